"""Every way to stop saves first, whatever the run is doing. The functions that are no tests run in child processes."""

import contextlib
import os
import pty
import re
import signal
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sockeye_like import Interrupted, Loss, Metric, Trainer
from sockeye_like.process.lifecycle import STOP_SIGNALS, run_command
from sockeye_like.tasks.text.task import TranslationTask
from sockeye_like.train import main, train
from test.helpers.faults import after_update, hang, impatient_watchdog, signalled_after
from test.helpers.processes import in_processes, rank, succeed
from test.helpers.runs import assert_same_run
from test.helpers.training import FLAT, resumed_at

pytestmark = pytest.mark.eager

FLAGS = "--max-updates 9 --decode-and-evaluate 1"


def stop_and_hang(*_):
    os.kill(os.getpid(), signal.SIGTERM)
    hang()


@contextlib.contextmanager
def handled_by(handler, number):
    """The tests themselves may have been started with a signal ignored."""
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("number", [signal.SIGINT, *STOP_SIGNALS])
def test_each_signal_saves(run, number):
    stopped = pytest.raises(Interrupted, match=f"{number.name}.*saved at update 2")
    with handled_by(signal.SIG_DFL, number), signalled_after(2, number), stopped:
        run.train("--max-updates 3 --execution eager")
    assert run.states()


def test_a_hangup_stays_ignored_under_nohup(run):
    with handled_by(signal.SIG_IGN, signal.SIGHUP), signalled_after(2, signal.SIGHUP):
        assert run.train("--max-updates 3 --execution eager").updates == 3


def in_a_terminal_that_closes(words):
    os.setsid()
    window, terminal = pty.openpty()
    # The first terminal that a session's leader opens becomes its controlling one.
    terminal = os.open(os.ttyname(terminal), os.O_RDWR)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(terminal, stream.fileno())
    with handled_by(signal.SIG_DFL, signal.SIGHUP), after_update(3, lambda: os.close(window)):
        main(words)


def test_a_closed_terminal_saves_and_logs(run):
    ended = in_processes(1, in_a_terminal_that_closes, run.words("--max-updates 9"))
    assert ended.statuses == [128 + signal.SIGHUP] and re.search(r"SIGHUP.*saved.*update 3\b", run.log)


@pytest.mark.parametrize(("place", "saved_at"), [("metric", 5), ("callback", 5), ("decoding", 5), ("update", 3)])
def test_what_hangs_is_broken_off(run, place, saved_at):
    hooks, mishap = {"metrics": FLAT}, contextlib.nullcontext()
    if place == "metric":
        hooks["metrics"] = [Metric("flat", stop_and_hang)]
    elif place == "callback":
        hooks["callbacks"] = [stop_and_hang]
    elif place == "decoding":
        mishap = mock.patch("sockeye_like.training.validation.Validator._decode", stop_and_hang)
    else:
        mishap = after_update(3, mock.patch.object(TranslationTask, "loss", stop_and_hang).start)
    flags = f"{FLAGS} --execution eager"
    try:
        with impatient_watchdog(), mishap, pytest.raises(Interrupted, match=f"saved at update {saved_at}"):
            run.train(flags, **hooks)
    finally:
        mock.patch.stopall()
    unbroken = run.beside("unbroken")
    for each_run in (run, unbroken):
        each_run.train(flags, metrics=FLAT)
    assert_same_run(run, unbroken)


class StuckOnce(nn.BatchNorm1d):
    passes_left = -1

    def forward(self, inputs):
        outputs = super().forward(inputs)
        self.passes_left -= self.training
        if not self.passes_left:
            stop_and_hang()
        return outputs


def squares(outputs, _):
    return Loss((outputs[0] - 1).square().sum(), 4)


def test_an_update_that_is_broken_off_leaves_no_trace_in_batch_norm(tmp_path):
    def fit(name, passes=-1):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 2), StuckOnce(2))
        model[1].passes_left = passes
        task = SimpleNamespace(model=model, inputs=lambda batch, _: batch[0], loss=squares)
        loader = DataLoader(TensorDataset(torch.randn(40, 3)), batch_size=4)
        Trainer(task, loader, loader, output=tmp_path / name, max_updates=9, execution="eager").fit()
        return torch.load(tmp_path / name / "params.best", weights_only=True)

    with impatient_watchdog(), pytest.raises(Interrupted, match="saved at update"):
        fit("broken", passes=5)
    torch.testing.assert_close(fit("broken"), fit("unbroken"), rtol=0, atol=0)


def with_a_callback_that_never_lets_go(words):
    def stubborn(_):
        os.kill(os.getpid(), signal.SIGTERM)
        while True:
            with contextlib.suppress(BaseException):
                hang()

    with impatient_watchdog(exit_after=1):
        run_command(lambda words: train(words, callbacks=[stubborn]), words)


def test_a_process_that_cannot_be_interrupted_exits_once_it_is_saved(run):
    ended = in_processes(1, with_a_callback_that_never_lets_go, run.words(FLAGS))
    assert ended.statuses == [128 + signal.SIGTERM] and re.search(r"\bsaved\b.*respond", run.log)
    assert run.train(FLAGS).updates == 9 and resumed_at(run) == [5]


def with_a_stuck_secondary(words):
    def get_stuck():
        # The primary is by then waiting for this worker's gradients, where no signal handler runs.
        TranslationTask.loss = stop_and_hang

    with impatient_watchdog(), after_update(3, get_stuck) if rank() else contextlib.nullcontext():
        main(words)


@pytest.mark.long
def test_the_primary_saves_alone_when_another_worker_is_stuck(run):
    ended = in_processes(2, with_a_stuck_secondary, run.words(FLAGS))
    assert ended.statuses == [128 + signal.SIGTERM] * 2 and "saved at update 3" in run.log, ended.consoles
    unbroken = run.beside("unbroken")
    for each_run in (run, unbroken):
        succeed(2, main, each_run.words(FLAGS))
    assert_same_run(run, unbroken)
