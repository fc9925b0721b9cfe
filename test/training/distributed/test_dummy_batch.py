"""Where an epoch's batches do not divide among the workers, the short worker runs a dummy batch, without a trace."""

import pytest
import torch
from torch import nn

from sockeye_like.nn.norms import MaskedBatchNorm
from sockeye_like.training.checkpoint.history import read_metrics
from test.helpers.custom_models import POINTS, Regression, dataset, fit
from test.helpers.processes import rank, succeed
from test.helpers.tracing import use_tracer


class Synchronized(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.output = nn.Linear(3, 4), MaskedBatchNorm(4), nn.Linear(4, 1)

    def forward(self, points):
        states = self.first(points)[:, None]
        return self.output(self.norm(states, torch.ones_like(states[:, :, :1])).tanh())[:, 0]


class Listed(Synchronized):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([self.norm])


def train_one_epoch(build, folder, tracer, settings):
    """Saves each worker's own weights and buffers, as they are at the last update."""
    if tracer:
        use_tracer(pytest.MonkeyPatch(), tracer)

    def watched():
        model = build()
        model.register_load_state_dict_pre_hook(lambda *_: torch.save(model.state_dict(), folder / f"{rank()}.pt"))
        return model

    fit(watched, folder / "model", POINTS + 100, optimizer="sgd", max_updates=None, max_num_epochs=1, **settings)


def by_hand(build, updates):
    """Each update is a list of passes, and each pass the numbers of the batches that are normalized together."""
    torch.manual_seed(0)
    task, batches = Regression(build()), POINTS.split(4)
    optimizer = torch.optim.SGD(task.model.parameters(), 0.01)
    for passes in updates:
        optimizer.zero_grad()
        for numbers in passes:
            batch = dataset(torch.cat([batches[number] for number in numbers])).tensors
            (task.loss((task.model(batch[0]),), batch).total / (4 * sum(map(len, passes)))).backward()
        optimizer.step()
    return task.model.state_dict()


def assert_equal_on_both_workers(folder, expected):
    for worker in (0, 1):
        torch.testing.assert_close(torch.load(folder / f"{worker}.pt"), expected)


@pytest.mark.long
def test_synchronized_batch_norm_sees_only_the_real_batches(tracer, tmp_path):
    succeed(2, train_one_epoch, Synchronized, tmp_path, tracer, {"execution": "trace"})
    assert_equal_on_both_workers(tmp_path, by_hand(Synchronized, [[(0, 1)], [(2, 3)], [(4,)]]))


def test_so_it_does_with_gradient_accumulation_and_activation_checkpointing(tmp_path):
    succeed(2, train_one_epoch, Listed, tmp_path, None, {"update_interval": 3, "activation_checkpointing": True})
    assert_equal_on_both_workers(tmp_path, by_hand(Listed, [[(0,), (2, 1), (4, 3)]]))


class Counting(nn.Module):
    """It replaces its buffer, where torch's batch norm updates in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, states):
        if self.training:
            self.passes = self.passes + 1
        return states


def with_torchs_batch_norm():
    return nn.Sequential(nn.BatchNorm1d(3), Counting(), nn.Linear(3, 1))


def test_a_users_own_buffers_are_not_moved(tmp_path):
    succeed(2, train_one_epoch, with_torchs_batch_norm, tmp_path, None, {"execution": "eager"})
    for worker in (0, 1):
        local, norm, saved = POINTS.split(4)[worker::2], nn.BatchNorm1d(3), torch.load(tmp_path / f"{worker}.pt")
        for batch in local:
            norm(batch)
        torch.testing.assert_close(saved["0.running_mean"], norm.running_mean)
        assert saved["0.num_batches_tracked"] == saved["1.passes"] == len(local)


def test_all_workers_validate_with_the_statistics_that_are_saved(tmp_path):
    succeed(2, train_one_epoch, with_torchs_batch_norm, tmp_path, None, {"execution": "eager"})
    task, batch = Regression(with_torchs_batch_norm().eval()), dataset(POINTS + 100).tensors
    task.model.load_state_dict(torch.load(tmp_path / "model/params.best"))
    expected = task.loss((task.model(batch[0]),), batch).total.item() / len(POINTS)
    assert read_metrics(tmp_path / "model")[-1]["loss-val"] == pytest.approx(expected, rel=1e-5)


def with_a_frozen_batch_norm_too():
    frozen = nn.BatchNorm1d(4).requires_grad_(False)
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), frozen, nn.Linear(4, 1))


def in_both_precisions(folder):
    half = {"amp": True, "amp_dtype": "bfloat16", "amp_level": "O2"}
    exact, halved = (
        fit(with_a_frozen_batch_norm_too, folder / name, POINTS, **settings)
        for name, settings in (("exact", {}), ("halved", half))
    )
    assert (exact[1].weight - 1).abs().max() > 0.02
    torch.testing.assert_close(halved.state_dict(), exact.state_dict(), atol=0.01, rtol=0.02)


def test_torchs_batch_norm_learns_at_level_o2_as_in_float32(tmp_path):
    succeed(2, in_both_precisions, tmp_path)


def test_batch_norm_beside_a_last_validation_batch_of_one_example(tmp_path):
    assert fit(with_torchs_batch_norm, tmp_path, POINTS[:9])[0].num_batches_tracked == 4
