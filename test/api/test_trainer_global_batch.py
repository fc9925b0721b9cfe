"""`Trainer` with a global batch size, and where memory runs out."""

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from sockeye_like import Metric, Trainer, UserError
from test.helpers.custom_models import POINTS, Regression, dataset
from test.helpers.processes import succeed


class Noisy(Dataset):
    def __len__(self):
        return len(POINTS)

    def __getitem__(self, index):
        return POINTS[index] + torch.randn(3) / 10, POINTS[index].sum(0, keepdim=True)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(dataset(POINTS))


class Cramped(nn.Linear):
    def __init__(self, most_rows):
        super().__init__(3, 1)
        self.most_rows, self.rows = most_rows, []

    def forward(self, points):
        if len(points) > self.most_rows:
            torch.empty(2**60, dtype=torch.uint8)
        self.rows.append(len(points))
        return super().forward(points)


class Predicting(Regression):
    def predictions(self, outputs, batch):
        return outputs[0][:, 0], batch[1][:, 0]


def fit(output, data, most_rows=99, **settings):
    """Returns the model. Its metric checks that the references come in their order."""
    torch.manual_seed(0)
    in_order = Metric("in-order", lambda _, references: float(references == POINTS.sum(1).tolist()))
    task = Predicting(Cramped(most_rows))
    settings = {"execution": "eager", "optimizer": "sgd", "initial_learning_rate": 0.05, "max_num_epochs": 2} | settings
    trainer = Trainer(task, data, dataset(POINTS), output=output, metrics=[in_order], **settings)
    trainer.fit()
    assert [row["in-order-val"] for row in trainer.history] == [1, 1]
    return task.model


def assert_close(first, second):
    torch.testing.assert_close(*(torch.load(path / "params.00002", weights_only=True) for path in (first, second)))


def on_workers(output):
    fit(output / "map", DataLoader(Noisy(), shuffle=True, num_workers=1), global_batch_size=9)
    fit(output / "stream", Stream(), global_batch_size=9)


@pytest.mark.long
def test_workers_share_each_batch_and_its_random_transforms(tmp_path):
    succeed(2, on_workers, tmp_path)
    for name, data in (("map", Noisy()), ("stream", Stream())):
        fit(tmp_path / "alone" / name, data, global_batch_size=9)
        assert_close(tmp_path / name, tmp_path / "alone" / name)


@pytest.mark.parametrize("processes", [0, 1])
def test_a_loaders_own_size_is_the_most_in_a_pass(tmp_path, processes):
    fit(tmp_path / "whole", Noisy(), global_batch_size=10)
    model = fit(tmp_path / "cut", DataLoader(Noisy(), 4, shuffle=True, num_workers=processes), global_batch_size=10)
    assert_close(tmp_path / "cut", tmp_path / "whole")
    assert model.rows[-12:] == [4, 3, 3] * 4


@pytest.mark.parametrize("data", [dataset(POINTS), Stream()])
@pytest.mark.parametrize("size", ["batch_size", "global_batch_size"])
def test_batches_that_do_not_fit_are_cut(tmp_path, data, size):
    fit(tmp_path / "whole", data, **{size: 20})
    fit(tmp_path / "cut", data, most_rows=8, **{size: 20})
    assert_close(tmp_path / "cut", tmp_path / "whole")


def test_a_model_that_is_written_for_one_batch_size_gets_only_that(tmp_path):
    model = nn.Sequential(nn.Flatten(0), nn.Linear(30, 10), nn.Unflatten(0, (10, 1)))
    trainer = Trainer(
        Regression(model), dataset(POINTS), dataset(POINTS), output=tmp_path, batch_size=10, max_updates=2
    )
    assert trainer.fit().updates == 2


def test_a_model_that_fails_while_its_operations_are_counted_trains_without_that_figure(tmp_path, monkeypatch):
    monkeypatch.setattr("sockeye_like.training.flops._flops", lambda name, *_: 1 // (name != "addmm"))
    fit(tmp_path, Noisy(), global_batch_size=10)
    assert "FLOP" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("data", "settings", "cause"),
    [
        (Noisy(), {"batch_size": 2}, "either"),
        (Noisy(), {"update_interval": 2}, "update-interval"),
        (DataLoader(Noisy(), batch_sampler=BatchSampler(range(20), 2, False)), {}, "batch_sampler"),
    ],
)
def test_what_contradicts_a_global_size_is_refused(tmp_path, data, settings, cause):
    with pytest.raises(UserError, match=cause):
        fit(tmp_path, data, global_batch_size=4, **settings)
