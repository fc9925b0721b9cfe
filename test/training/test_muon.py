import pytest
import torch

from sockeye_like.training.optim import muon
from test.runs import NO_DROPOUT
from test.tiny_models import tiny_model


@pytest.mark.parametrize("shape", [(16, 16), (48, 16), (16, 48)])
def test_the_float32_step_is_torchs_up_to_its_rounding(shape):
    torch.manual_seed(0)
    start, gradients, changes = torch.randn(2, *shape), torch.randn(4, 2, *shape), []
    for kind in (muon.Float32Muon, torch.optim.Muon):
        matrices = [matrix.clone().requires_grad_() for matrix in start]
        optimizer = kind(matrices, lr=0.1, weight_decay=0.3, momentum=0.8, adjust_lr_fn="match_rms_adamw")
        for pair in gradients:
            for matrix, gradient in zip(matrices, pair, strict=True):
                matrix.grad = gradient.clone()
            optimizer.step()
        changes.append(torch.stack(matrices) - start)
    assert (changes[0] - changes[1]).norm() < 0.03 * changes[1].norm()


def test_embeddings_norms_and_the_output_layer_are_left_to_adamw():
    model = tiny_model(weight_tying_type="none", transformer_positional_embedding_type="learned")
    taken = set(muon.hidden_matrices(model))
    for name, parameter in model.named_parameters():
        assert (parameter in taken) == (".layers." in name and parameter.ndim == 2), name


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_a_run_steps_matrices_orthogonally_and_the_rest_as_adamw_does(run, monkeypatch, has_bfloat16):
    monkeypatch.setattr(muon, "has_bfloat16", lambda _: has_bfloat16)
    adamw = run.beside("adamw")
    run.train(f"{NO_DROPOUT} --max-updates 1 --optimizer muon")
    adamw.train(f"{NO_DROPOUT} --max-updates 1 --optimizer adamw")
    assert torch.equal(run.weights()["output.weight"], adamw.weights()["output.weight"])
    name = "decoder.layers.0.feed_forward.expand.weight"
    step = (run.weights()[name] - run.weights("params.00000")[name]) / (0.01 * 0.2 * 16**0.5)
    assert torch.linalg.svdvals(step)[8] > 0.6 and torch.linalg.svdvals(step)[0] < 1.25
