import math

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from sockeye_like import RunFailed, load
from sockeye_like.families.transformer.family import Transformer
from sockeye_like.nn.transformer import EncoderLayer
from sockeye_like.train import main
from sockeye_like.training.step import TrainingStep
from test.helpers.faults import after_update, nan_gradients
from test.helpers.processes import succeed
from test.helpers.runs import NO_DROPOUT, Run, assert_close_run, assert_same_run
from test.helpers.tiny_models import BOS, EOS

pytestmark = pytest.mark.eager

PAIRS = [("a b c", "x y"), ("b", " ".join("xyzzy" * 4))]
SGD = f"{NO_DROPOUT} --optimizer sgd --initial-learning-rate 1 --max-updates 1"


@pytest.fixture
def uneven(tmp_path):
    """Two pairs, whose targets have 2 and 20 tokens."""
    for name in ("train", "val"):
        for side, suffix in enumerate(("src", "trg")):
            (tmp_path / f"{name}.{suffix}").write_text("".join(pair[side] + "\n" for pair in PAIRS))
    return Run(tmp_path, tmp_path / "model")


def plain_loss(run, checkpoint, smoothing):
    """A sentence at a time, on the eager model, with torch's loss."""
    stored = Transformer.read(run.folder, checkpoint)
    model, total = stored.model, 0
    for source, target in (
        [stored.tokenizers.source.vocabulary.encode(text.split()) for text in pair] for pair in PAIRS
    ):
        (hidden,) = model(torch.tensor([[*source, EOS]])[..., None], torch.tensor([[BOS, *target]])[..., None])
        labels = torch.tensor([*target, EOS])
        total += functional.cross_entropy(model.output(hidden[0]), labels, reduction="sum", label_smoothing=smoothing)
    return model, total / 24


@pytest.mark.long
@pytest.mark.parametrize(
    ("workers", "flags"),
    [(1, "--batch-size 2"), (1, "--batch-size 1 --update-interval 2"), (2, "--batch-size 1"), (2, "--batch-size 2")],
)
@pytest.mark.parametrize("clipping", ["none", "norm", "abs"])
def test_the_step_is_the_gradient_of_the_mean_over_all_tokens(uneven, workers, flags, clipping):
    flags = f"{SGD} {flags} --gradient-clipping-type {clipping} --gradient-clipping-threshold 0.05"
    succeed(workers, main, uneven.words(flags)) if workers > 1 else uneven.train(flags)
    model, loss = plain_loss(uneven, 0, 0.1)
    loss.backward()
    if clipping != "none":
        getattr(torch.nn.utils, "clip_grad_norm_" if clipping == "norm" else "clip_grad_value_")(
            model.parameters(), 0.05
        )
    trained = uneven.weights()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(trained[name], parameter - parameter.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("order", ["1", "3.5", "inf"])
def test_clipping_by_another_norm(uneven, order):
    uneven.train(
        f"{SGD} --gradient-clipping-type norm --gradient-clipping-threshold 0.05 --gradient-norm-order {order}"
    )
    model, trained = plain_loss(uneven, 0, 0.1)[0], uneven.weights()
    step = torch.cat([(trained[name] - parameter).flatten() for name, parameter in model.named_parameters()])
    assert step.norm(float(order)).item() == pytest.approx(0.05, rel=1e-3)


def test_perplexity_is_unsmoothed_and_weighted_by_token(uneven):
    uneven.train(f"{SGD} --batch-size 1 --update-interval 2 --label-smoothing 0.4")
    for checkpoint, key in ((0, "perplexity-train"), (1, "perplexity-val")):
        assert uneven.column(key) == [pytest.approx(math.exp(plain_loss(uneven, checkpoint, 0)[1].item()), rel=1e-5)]


@pytest.mark.parametrize(
    ("flags", "build"),
    [
        ("--optimizer adam --optimizer-betas 0.5:0.7", lambda p: torch.optim.Adam(p, 0.01, (0.5, 0.7), 1e-3, 0.2)),
        ("--optimizer adamw", lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3, weight_decay=0.2)),
        ("--optimizer sgd --momentum 0.8", lambda p: torch.optim.SGD(p, 0.01, 0.8, weight_decay=0.2)),
    ],
)
def test_the_optimizers_get_their_settings(uneven, flags, build):
    uneven.train(
        f"{NO_DROPOUT} --max-updates 3 --weight-decay 0.2 --optimizer-eps 1e-3 --checkpoint-interval 1 {flags}"
    )
    model = plain_loss(uneven, 0, 0.1)[0]
    optimizer = build(model.parameters())
    for checkpoint in range(3):
        twin, loss = plain_loss(uneven, checkpoint, 0.1)
        for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, twin.parameters()), strict=True):
            parameter.grad = gradient
        optimizer.step()
    torch.testing.assert_close(uneven.weights(), dict(model.state_dict()), rtol=1e-4, atol=1e-5)


def test_a_nan_gradient_skips_that_update(run):
    with nan_gradients(lambda update: update == 2):
        run.train("--max-updates 3 --checkpoint-interval 1")
    torch.testing.assert_close(run.weights("params.00001"), run.weights("params.00002"), rtol=0, atol=0)
    assert not torch.equal(run.weights("params.00002")["output.bias"], run.weights()["output.bias"])
    assert "Update 2 is skipped" in run.log


def test_a_streak_of_nan_gradients_stops_the_run(run):
    with nan_gradients(lambda update: update > 5), pytest.raises(RunFailed, match=r"finite.* 25 .*update 30\b"):
        run.train("--max-updates 99")
    assert all(tensor.isfinite().all() for tensor in run.weights().values())
    assert len(load(run.folder).translate(["a"])) == 1


def test_deterministic_lasts_for_the_run_and_changes_nothing_on_a_cpu(run):
    seen, plain = [], run.beside("plain")
    with after_update(1, lambda: seen.append(torch.are_deterministic_algorithms_enabled())):
        run.train("--max-updates 2 --deterministic")
        plain.train("--max-updates 2")
    assert seen == [True, False]
    assert_same_run(run, plain)


@pytest.mark.parametrize("flags", ["--loader-workers 3", "--activation-checkpointing"])
def test_settings_for_speed_and_memory_change_nothing(run, flags):
    plain = run.beside("plain")
    run.train(f"--max-updates 9 --update-interval 2 {flags}")
    plain.train("--max-updates 9 --update-interval 2")
    assert_same_run(run, plain)


def test_activation_checkpointing_runs_each_layer_twice(run, monkeypatch):
    calls, forward = [], EncoderLayer.forward
    monkeypatch.setattr(
        EncoderLayer, "forward", lambda self, *inputs: calls.append(self.training) or forward(self, *inputs)
    )
    with after_update(1, calls.clear):
        run.train("--max-updates 4 --activation-checkpointing")
    assert sum(calls) == 6


def test_r_drop_differs_from_the_plain_loss_only_through_dropout(run):
    flags, runs = "--max-updates 4 --optimizer sgd", [run.beside(name) for name in "abc"]
    run.train(f"{flags} {NO_DROPOUT}")
    for each_run, more in zip(runs, (f"{NO_DROPOUT} --r-drop 5", "--r-drop 5", "--r-drop 1"), strict=True):
        each_run.train(f"{flags} {more}")
    assert_close_run(run, runs[0])
    assert not torch.equal(runs[1].weights()["output.bias"], runs[2].weights()["output.bias"])


def test_no_value_is_read_back_before_the_optimizer_has_stepped(run, monkeypatch):
    """On a GPU each would make the host wait. It runs eagerly, as a trace reads sizes from tensors on the host."""
    names, update = [], TrainingStep.update

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), named=None):
            names.append(operator.__name__.split(".")[0])
            return operator(*arguments, **named or {})

    def recorded(*arguments):
        with Recording():
            return update(*arguments)

    monkeypatch.setattr(TrainingStep, "update", recorded)
    run.train(f"{NO_DROPOUT} --max-updates 1 --update-interval 2 --gradient-clipping-type norm --execution eager")
    waits = {"_local_scalar_dense", "nonzero", "masked_select", "index", "equal"}
    assert not waits & set(names[: names.index("_fused_adam_")]) and "_local_scalar_dense" in names
