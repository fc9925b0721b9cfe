"""Iterable datasets in `Trainer`."""

import itertools
import random
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from sockeye_like import Interrupted, Trainer, UserError
from test.helpers.custom_models import POINTS, Regression, assert_same_state, dataset
from test.helpers.faults import signalled_after
from test.helpers.processes import rank, succeed

OTHER_BATCHES = r"\bstream\b.*\bdiffer"


class Stream(IterableDataset):
    def __init__(self, make=lambda: POINTS):
        self.make, self.epochs = make, []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        process = get_worker_info()
        share = (process.id, None, process.num_workers) if process else (None,)
        return ((point, point.sum(0, keepdim=True)) for point in itertools.islice(self.make(), *share))


class Sized(Stream):
    def __len__(self):
        return len(POINTS)


def noisy():
    return (point + torch.randn(3) * random.random() * np.random.rand() for point in POINTS)


def endless():
    return itertools.chain.from_iterable(noisy() for _ in itertools.count())


def fit(output, data, validation=None, processes=0, **settings):
    torch.manual_seed(0)
    task = Regression(nn.Linear(3, 1))
    settings = {"execution": "eager", "initial_learning_rate": 0.05} | settings
    trainer = Trainer(task, DataLoader(data, 3, num_workers=processes), validation, output=output, **settings)
    trainer.fit()
    return task.model, [{key: row[key] for key in row if key != "time-elapsed"} for row in trainer.history]


@pytest.mark.parametrize(("kind", "schedule"), [(Stream, "none"), (Sized, "linear-decay")])
def test_a_stream_trains_and_validates_as_the_same_examples_with_indices_do(tmp_path, kind, schedule):
    settings, stream = {"max_num_epochs": 2, "update_interval": 2, "learning_rate_scheduler_type": schedule}, kind()
    model, history = fit(tmp_path / "stream", stream, kind(), **settings)
    expected = fit(tmp_path / "indexed", dataset(POINTS), dataset(POINTS), **settings)
    assert_same_state(model, expected[0])
    assert history == expected[1] and [row["updates"] for row in history] == [4, 8] and stream.epochs == [0, 1]


@pytest.mark.parametrize(("make", "processes"), [(noisy, 0), (endless, 0), (noisy, 2)])
def test_a_resume_is_exact_if_the_stream_repeats_itself(tmp_path, make, processes):
    settings = {"processes": processes, "max_updates": 12, "checkpoint_interval": 4}
    with signalled_after(10), pytest.raises(Interrupted):
        fit(tmp_path / "resumed", Stream(make), **settings)
    resumed, unbroken = (fit(tmp_path / name, Stream(make), **settings) for name in ("resumed", "unbroken"))
    assert_same_state(resumed[0], unbroken[0])
    log = (tmp_path / "resumed" / "log").read_text()
    assert (
        resumed[1] == unbroken[1]
        and re.search(r"stream.*batch \d+.*epoch \d+", log)
        and not re.search(OTHER_BATCHES, log)
    )


@pytest.mark.parametrize("other", [POINTS.flip(0), POINTS[:6]], ids=["another order", "shorter"])
def test_a_resume_on_another_stream_warns_and_goes_on(tmp_path, other):
    fit(tmp_path, Stream(), max_updates=4)
    assert fit(tmp_path, Stream(lambda: other), max_updates=6)[1][-1]["updates"] == 6
    assert re.search(OTHER_BATCHES, (tmp_path / "log").read_text())


def fit_on_each_worker(folder):
    fit(folder / "two", Stream(noisy), Stream(), max_num_epochs=2)
    # Split by rank, and alike but for the end
    for name, points in (("split", POINTS[rank() :: 2]), ("longer", POINTS[: 6 + rank()])):
        with pytest.raises(UserError, match=r"stream.*\brank\b"):
            fit(folder / name, Stream(lambda points=points: points), max_num_epochs=1)


@pytest.mark.long
def test_two_workers_equal_one_and_must_read_the_same_stream(tmp_path):
    succeed(2, fit_on_each_worker, tmp_path)
    alone, _ = fit(tmp_path / "one", Stream(noisy), Stream(), max_num_epochs=2, update_interval=2)
    torch.testing.assert_close(torch.load(tmp_path / "two" / "params.best"), dict(alone.state_dict()))


def test_a_dry_run_needs_no_length(tmp_path, capsys):
    fit(tmp_path, Stream(endless), max_updates=9, dry_run=True)
    printed = capsys.readouterr().out
    assert (
        re.search(r"\bstream\b.*batches\D* 3\b", printed)
        and "every 4,000 updates" in printed
        and "an epoch has" not in printed
    )


def test_what_cannot_work_is_refused(tmp_path):
    once = iter(POINTS)
    for data, settings, message in (
        (Stream(lambda: once), {}, "training data.*epoch 2"),
        (Stream(), {"validation": Stream(list)}, "validation data.*batch"),
        (Stream(), {"learning_rate_scheduler_type": "cosine-decay"}, "no length.*needs max_updates"),
    ):
        with pytest.raises(UserError, match=message):
            fit(tmp_path, data, max_num_epochs=2, overwrite_output=True, **settings)
