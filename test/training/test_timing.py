"""The shares of the time, the count of operations, stragglers and profiles. No test here depends on a real speed."""

import gzip
import json
import re
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from sockeye_like.training import clock
from sockeye_like.training.clock import PHASES, Clock, Times
from sockeye_like.training.flops import FlopModel
from sockeye_like.training.reporting.timing import _straggler
from test.helpers.runs import assert_same_run

pytestmark = pytest.mark.eager


def test_each_moment_belongs_to_the_innermost_phase(monkeypatch):
    monkeypatch.setattr(clock, "time", mock.Mock(perf_counter=iter([0, 1, 3, 7, 15, 31, 63]).__next__))
    timer = Clock()
    with timer.phase("computing"), timer.phase("loading"):
        pass
    timer.count_as_waiting(3)
    expected = {"other": 1 + 16, "computing": 2 + 8 - 3, "loading": 4, "waiting": 3}
    assert timer.lap().seconds == dict.fromkeys(PHASES, 0) | expected
    assert timer.lap().total == 32


def test_operations_are_counted_as_torch_counts_them():
    model = nn.Sequential(nn.Conv1d(4, 6, 3, groups=1), nn.ConvTranspose1d(6, 2, 2), nn.Linear(9, 5))
    counted, flops = mock.Mock(width=10, size=30, is_dummy=False), FlopModel()

    def run():
        states = model(torch.ones(3, 4, 10))
        (states @ states.mT).sum().backward()

    with flops.counting(counted):
        run()
    with FlopCounterMode(display=False) as oracle:
        run()
    assert flops.of([counted, counted]) == pytest.approx(2 * oracle.get_total_flops())


def test_a_checkpoint_logs_its_times_and_keeps_its_samples_off_the_console(run, capsys):
    run.train("--max-updates 5 --decode-and-evaluate 2")
    console = capsys.readouterr().err
    shares = {phase: int(share) for share, phase in re.findall(r"(\d+)% (\w+)[,;]", re.search("Time: .*", console)[0])}
    assert tuple(shares) == PHASES and sum(shares.values()) == pytest.approx(100, abs=3) and "FLOP/s" in console
    assert "reference:" in run.log and "reference:" not in console
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert events.Scalars("time/saving-percent")[0].value == pytest.approx(shares["saving"], abs=0.51)
    assert events.Scalars("time/gflops-per-second")[0].value > 0


def test_a_profile_names_the_phases_and_changes_nothing(run):
    plain = run.beside("plain")
    plain.train("--max-updates 7")
    run.train("--max-updates 7 --profile 4")
    names = [
        event["name"]
        for event in json.loads(gzip.decompress((run.folder / "profile.json.gz").read_bytes()))["traceEvents"]
    ]
    assert [names.count(name) for name in ("forward", "backward", "optimizer", "validating", "saving")] == [
        4,
        4,
        4,
        1,
        1,
    ]
    assert {"loading", "waiting"} < set(names)
    assert_same_run(run, plain)


@pytest.mark.parametrize(
    ("loading", "computing", "flops", "verdict"),
    [(1, 11, 1, None), (1, 15, 1, "Worker 2 on far .*computing"), (6, 10, 1, "Worker 2 .*loading"), (1, 15, 1.5, None)],
)
def test_a_straggler_is_slower_at_the_same_work(loading, computing, flops, verdict):
    usual = "near", Times({"loading": 1, "computing": 10}, 1)
    found = _straggler([usual, usual, ("far", Times({"loading": loading, "computing": computing}, flops))])
    assert re.search(verdict, found) if verdict else found is None
