"""A user's own model, optimizer and data, through `Trainer`."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from sockeye_like import Loss, Metric, Trainer
from sockeye_like.tasks.custom.data import Movable
from test.helpers import custom_models
from test.second_device.backend import DEVICE, module
from test.second_device.watching import WAITS_IN_APEX, assert_waits, watched_updates

_POINTS = torch.randn(16, 5, 3, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(_POINTS, _POINTS.sum((1, 2))[:, None] / 50)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 4).requires_grad_(False)
        self.cells = nn.LSTM(4, 4, batch_first=True)
        self.rest = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))

    def forward(self, points):
        return self.rest(self.cells(self.first(points))[0][:, -1])


class Regression:
    def __init__(self):
        torch.manual_seed(0)
        self.model = Network()

    def inputs(self, batch, training):
        return batch[0]

    def loss(self, outputs, batch):
        errors = outputs[0].float() - batch[1]
        return Loss(errors.square().sum() / 50, len(batch[1]), parts={"bias": errors.sum(), "one": 1})

    def predictions(self, outputs, batch):
        return outputs[0], batch[1]


def fit(folder, updates, optimizer, **settings):
    task = Regression()
    chosen = optimizer if isinstance(optimizer, str) else optimizer(task.model.parameters())
    with watched_updates() as recordings:
        settings |= {
            "max_updates": updates,
            "checkpoint_interval": 2,
            "metrics": [Metric("first", lambda found, _: found[0][0])],
        }
        trainer = Trainer(task, DATA, DATA, output=folder, batch_size=4, optimizer=chosen, **settings)
        trainer.fit()
    assert {parameter.device for parameter in task.model.parameters()} == {DEVICE}
    return [(row["loss-val"], row["bias-train"], row["first-val"]) for row in trainer.history], recordings


def adagrad(parameters):
    """It makes its state at once, on the CPU."""
    return torch.optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.1)


@pytest.mark.parametrize(
    ("optimizer", "settings", "waits", "cells"),
    [
        ("muon", {"amp": True, "amp_dtype": "bfloat16"}, {}, "lstm in torch.bfloat16"),
        # The host must learn whether the gradient is finite before it calls an optimizer that cannot skip by itself.
        (adagrad, {}, {"_local_scalar_dense": 1}, "lstm in torch.float32"),
        (lambda parameters: torch.optim.AdamW(parameters, fused=True), {}, {}, "lstm in torch.float32"),
        ("adam", {"apex_amp": True, "ema_decay": 0.5}, WAITS_IN_APEX, "lstm in torch.float16"),
    ],
    ids=["muon", "own adagrad", "own fused adamw", "apex"],
)
def test_it_trains_and_resumes(tmp_path, optimizer, settings, waits, cells):
    unbroken, recordings = fit(tmp_path / "unbroken", 4, optimizer, **settings)
    assert_waits(recordings, waits)
    assert recordings[-1].notes == {cells} and unbroken[0] != unbroken[1]
    fit(tmp_path / "resumed", 2, optimizer, **settings)
    assert fit(tmp_path / "resumed", 4, optimizer, **settings)[0] == unbroken


def test_without_bfloat16_a_model_that_holds_a_t5_trains_in_float32(tmp_path, monkeypatch):
    def build():
        model = nn.Sequential(nn.Linear(3, 1))
        model[0].config = SimpleNamespace(model_type="t5")
        return model

    monkeypatch.setattr(module, "has_bfloat16", False)
    custom_models.fit(build, tmp_path, amp=True, max_updates=1)
    assert "Precision: float32" in (tmp_path / "log").read_text()


def test_a_batch_with_an_expanded_tensor_is_pinned():
    positions = torch.arange(3).expand(2, 3)
    (pinned,) = Movable([positions]).pin_memory().content
    assert pinned.is_pinned() and torch.equal(pinned, positions)
