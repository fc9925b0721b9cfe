"""Models that leave parameters out of a batch: always, or by a draw from any of the three generators."""

import dataclasses
import random
import re

import numpy as np
import pytest
import torch
from torch import nn

from sockeye_like import UserError
from sockeye_like.train import train
from sockeye_like.training import run as running
from sockeye_like.training.step import TrainingStep
from test.helpers.custom_models import assert_same_state, fit
from test.helpers.processes import succeed
from test.helpers.runs import assert_close_run

DRAWS = [random.random, np.random.rand, lambda: torch.rand(()).item()]
ADAMW = {"optimizer": "adamw", "weight_decay": 0.1, "execution": "eager"}
HALF = {"amp": True, "amp_dtype": "bfloat16", "amp_level": "O2"}


class Sometimes(nn.Linear):
    def __init__(self, kind):
        super().__init__(3, 3)
        self.kind = kind

    def forward(self, states):
        return states + super().forward(states).tanh() if DRAWS[self.kind]() < 0.4 else states.sin()


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3), *map(Sometimes, range(3)), nn.Linear(3, 1)])
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, states):
        for layer in self.layers:
            states = layer(states)
        return states


def fit_in_each_precision(folder, update_interval):
    # Every third update has one batch, so that the second worker runs a dummy batch.
    for name, precision in (("float32", {}), ("half", HALF)):
        fit(Skipping, folder / name, max_updates=9, update_interval=update_interval, **ADAMW, **precision)


def test_two_workers_train_the_model_that_one_does(tmp_path):
    succeed(2, fit_in_each_precision, tmp_path / "two", 1)
    fit_in_each_precision(tmp_path / "one", 2)
    for name, tolerance in (("float32", 1e-6), ("half", 2e-3)):
        first, alone, two = (
            torch.load(tmp_path / count / name / file)
            for count, file in (("one", "params.00000"), ("one", "params.best"), ("two", "params.best"))
        )
        torch.testing.assert_close(alone, two, rtol=0, atol=tolerance)
        assert [key for key in two if torch.equal(first[key], two[key])] == ["unused"]


def test_the_draws_are_the_same_after_a_resume_and_in_a_recomputed_layer_and_the_callers_go_on(tmp_path):
    random.seed(3), np.random.seed(3)
    unbroken = fit(Skipping, tmp_path / "unbroken", max_updates=8, **ADAMW)
    assert (random.random(), np.random.rand()) == (random.Random(3).random(), np.random.RandomState(3).rand())
    for updates in (3, 8):
        resumed = fit(Skipping, tmp_path / "resumed", max_updates=updates, activation_checkpointing=True, **ADAMW)
    assert_same_state(unbroken, resumed)


def train_with(fields, words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            running, "TrainingStep", lambda job, *rest: TrainingStep(dataclasses.replace(job, **fields), *rest)
        )
        train(words)


@pytest.mark.long
def test_a_weight_that_only_the_loss_uses_is_not_taken_for_skipped(run):
    two, flags = run.beside("two"), "--max-updates 3 --optimizer sgd --weight-tying-type none"
    succeed(2, train_with, {"may_skip_parameters": True, "untraceable": "it drops layers"}, two.words(flags))
    run.train(f"{flags} --update-interval 2")
    assert_close_run(run, two)
    assert re.search("eager.*it drops layers", two.log) and "Execution: eager" in two.log
    with pytest.raises(UserError, match="cannot be traced.*it drops layers"):
        train_with({"untraceable": "it drops layers"}, run.words(f"{flags} --execution trace"))
