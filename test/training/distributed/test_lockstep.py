"""A worker that runs out of memory plays the collectives that the others wait in, and keeps nothing of its pass."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn

from sockeye_like.nn.norms import MaskedBatchNorm
from sockeye_like.training.step import TrainingStep
from test.helpers.custom_models import Regression, fit
from test.helpers.faults import short_of_memory
from test.helpers.processes import rank, succeed
from test.helpers.tracing import without_inductor


class Wide(nn.Module):
    """Its last matrix fills DDP's first bucket, which goes before the norm's sums, or after them once compiled."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 4), MaskedBatchNorm(4), nn.Linear(4, 2**16)

    def forward(self, points):
        states = self.first(points)[:, None]
        return self.last(self.norm(states, torch.ones_like(states[:, :, :1]))).mean(2)


def short_twice(folder, execution):
    """Worker 1 fails in the first attempt at updates 2 and 3."""
    update, loss, is_due, updates = TrainingStep.update, Regression.loss, [], itertools.count(1)

    def counted(self, *given):
        is_due.extend([True] * (next(updates) in (2, 3) and rank() == 1))
        return update(self, *given)

    def starving(self, *given):
        return torch.empty(2**60, dtype=torch.uint8) if is_due and is_due.pop() else loss(self, *given)

    with (
        without_inductor("aot_eager"),
        mock.patch.object(TrainingStep, "update", counted),
        mock.patch.object(Regression, "loss", starving),
    ):
        fit(Wide, folder / execution, execution=execution, optimizer="sgd")


def eager_and_compiled(folder):
    for execution in ("eager", "compile"):
        short_twice(folder, execution)


@pytest.mark.long
def test_compiled_code_has_its_own_order_of_collectives(tmp_path):
    succeed(2, eager_and_compiled, tmp_path)
    log = (tmp_path / "compile/log").read_text()
    assert "Execution: compiled" in log and log.count("ran out of memory on worker 1") == 2
    torch.testing.assert_close(*(torch.load(tmp_path / name / "params.best") for name in ("compile", "eager")))


def alone_in_a_group(folder):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    for parallel in ("ddp", "fsdp"):
        with short_of_memory(lambda update, rows: update == 2 and rows > 3, "backward", MaskedBatchNorm):
            fit(Wide, folder / parallel, execution="eager", optimizer="sgd", max_updates=2, parallel=parallel)


@pytest.mark.long
def test_a_lone_worker_in_a_group_keeps_no_gradient_of_a_failed_pass(tmp_path):
    succeed(1, alone_in_a_group, tmp_path)
    assert "Update 2 ran out of memory" in (tmp_path / "fsdp/log").read_text()
    found, expected = (torch.load(tmp_path / name / "params.best") for name in ("fsdp", "ddp"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
