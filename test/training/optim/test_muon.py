from unittest import mock

import pytest
import torch
from torch import nn

from sockeye_like import UserError
from sockeye_like.training.optim import muon
from test.helpers.custom_models import assert_same_state, fit
from test.helpers.runs import NO_DROPOUT

pytestmark = pytest.mark.eager


@pytest.mark.parametrize("shape", [(16, 16), (48, 16), (16, 48)])
def test_our_steps_are_torchs_up_to_its_rounding(shape):
    torch.manual_seed(0)
    start, gradients, changes = torch.randn(2, *shape), torch.randn(4, 2, *shape), []
    for kind in (muon.BatchedMuon, torch.optim.Muon):
        matrices = [matrix.clone().requires_grad_() for matrix in start]
        optimizer = kind(matrices, lr=0.1, weight_decay=0.3, momentum=0.8, adjust_lr_fn="match_rms_adamw")
        for pair in gradients:
            for matrix, gradient in zip(matrices, pair, strict=True):
                matrix.grad = gradient.clone()
            optimizer.step()
        changes.append(torch.stack(matrices) - start)
    assert (changes[0] - changes[1]).norm() < 0.03 * changes[1].norm()


def muon_matrices(folder):
    return torch.load(max((folder / "training_state").glob("state.*.pt")), weights_only=True)["muon_matrices"]


def test_embeddings_norms_and_the_output_layer_are_left_to_adamw(run):
    run.train(
        "--max-updates 1 --optimizer muon --weight-tying-type none --transformer-positional-embedding-type learned"
    )
    hidden = [name for name, tensor in run.weights().items() if ".layers." in name and tensor.ndim == 2]
    assert muon_matrices(run.folder) == hidden
    assert f"Muon for {len(hidden)} hidden weight tensors" in run.log


def flat():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


class Nested(nn.Module):
    """Two output layers, which are neither direct children nor the last to be defined, and a tied embedding."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), nn.Linear(8, 1)])
        self.signs, self.tied, self.recurrence = nn.Embedding(8, 8), nn.Linear(8, 8), nn.GRU(3, 8)
        self.attention = nn.MultiheadAttention(8, 2)
        self.tied.weight = self.signs.weight

    def forward(self, points):
        states = self.tied(self.recurrence(points)[0] + self.signs((points[:, 0] > 0).long()))
        states = states + self.attention(states, states, states)[0]
        return self.heads[0](states) + self.heads[1](states)


def test_the_hidden_matrices_of_a_flat_sequence_get_muon_and_the_log_counts_both_groups(tmp_path):
    models = [fit(flat, tmp_path / name, optimizer=name, max_updates=1) for name in ("muon", "adamw")]
    differing = [
        name for name, parameter in models[0].named_parameters() if not parameter.equal(models[1].get_parameter(name))
    ]
    assert differing == muon_matrices(tmp_path / "muon") == ["0.weight", "2.weight"]
    log = (tmp_path / "muon" / "log").read_text()
    assert "Muon for 2 hidden weight tensors (88 parameters), AdamW for 4 other tensors (25 parameters)" in log


def test_nested_output_layers_and_embeddings_are_left_to_adamw(tmp_path):
    fit(Nested, tmp_path, optimizer="muon", execution="eager")
    assert muon_matrices(tmp_path) == [
        "heads.0.0.weight",
        "recurrence.weight_ih_l0",
        "recurrence.weight_hh_l0",
        "attention.in_proj_weight",
        "attention.out_proj.weight",
    ]


NESTED_LAYERS = [
    *(f"heads.{path}.weight" for path in ("0.0", "0.2", "1")),
    *("recurrence.weight_ih_l0", "recurrence.weight_hh_l0", "attention.out_proj.weight"),
]


@pytest.mark.parametrize(("build", "matrices"), [(flat, []), (Nested, NESTED_LAYERS)])
def test_a_run_whose_state_does_not_record_its_groups_keeps_them(tmp_path, build, matrices):
    settings = {"optimizer": "muon", "execution": "eager", "checkpoint_interval": 2}
    with mock.patch.object(
        muon, "matrices_before_other_layers", lambda task, _: list(map(task.model.get_parameter, matrices))
    ):
        unbroken = fit(build, tmp_path / "unbroken", **settings, max_updates=6)
        fit(build, tmp_path / "old", **settings, max_updates=2)
    (path,) = (tmp_path / "old" / "training_state").glob("state.*.pt")
    torch.save({key: value for key, value in torch.load(path).items() if key != "muon_matrices"}, path)
    for updates in (4, 6):
        resumed = fit(build, tmp_path / "old", **settings, max_updates=updates)
    assert_same_state(resumed, unbroken)
    torch.testing.assert_close(
        *(torch.load(tmp_path / name / "params.00003") for name in ("old", "unbroken")), rtol=0, atol=0
    )
    assert muon_matrices(tmp_path / "old") == matrices


def test_a_parents_state_is_not_kept_for_other_groups(run):
    run.train("--max-updates 1 --optimizer muon")
    flags = f"--max-updates 1 --optimizer muon --finetune {run.folder} --keep-optimizer-state"
    run.beside("same").train(flags)
    (path,) = run.states()
    torch.save(torch.load(path) | {"muon_matrices": muon_matrices(run.folder)[1:]}, path)
    with pytest.raises(UserError, match="--keep-optimizer-state"):
        run.beside("other").train(flags)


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
