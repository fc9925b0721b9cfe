import logging
import os
import signal
import threading

import pytest
import torch

from sockeye_like import Metric
from test.helpers.runs import assert_same_run

pytestmark = pytest.mark.eager


def fail(*_):
    raise ZeroDivisionError("oops")


def test_hooks_see_each_checkpoint_once_its_files_are_there(run):
    seen = []

    def on_checkpoint(event):
        torch.testing.assert_close(torch.load(event.params_path, weights_only=True), dict(event.model.state_dict()))
        seen.append(("event", event.update, event.metrics["count-val"], event.model.training))

    run.train(
        "--max-updates 7 --decode-and-evaluate 3 --amp --amp-dtype bfloat16 --amp-level O2",
        custom_metrics_logger=lambda metrics, checkpoint: seen.append((checkpoint, metrics["perplexity-val"])),
        checkpoint_callback=lambda checkpoint: seen.append((checkpoint, len(run.rows()), len(run.states()))),
        metrics=[Metric("count", lambda hypotheses, references: len(hypotheses) + len(references))],
        callbacks=[on_checkpoint],
    )
    first, second = run.column("perplexity-val")
    assert seen == [(1, first), (1, 1, 2), ("event", 5, 6, False), (2, second), (2, 2, 2), ("event", 7, 6, False)]


def test_a_callback_stops_the_run_and_a_rerun_goes_on(run):
    assert run.train("--max-updates 10", callbacks=[lambda event: event.stop()]).updates == 5
    assert run.train("--max-updates 10").updates == 10


def test_a_metrics_logger_that_raises_and_a_callback_that_draws_random_numbers_change_nothing(run):
    plain = run.beside("plain")
    plain.train("--max-updates 10")
    run.train("--max-updates 10", custom_metrics_logger=fail, callbacks=[lambda _: torch.rand(9)])
    assert run.log.count("ZeroDivisionError: oops") == 2
    assert_same_run(run, plain)


def test_the_callers_process_is_left_as_it_was_found(run):
    def surroundings():
        loggers = [logging.getLogger(name) for name in ("", "sockeye_like")]
        return (
            [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            os.environ.get("SOME_SETTING"),
        )

    before, during = surroundings(), []
    run.train(
        "--max-updates 1 --threads 2 --env SOME_SETTING=a=b",
        checkpoint_callback=lambda _: during.append(surroundings()),
    )
    assert surroundings() == before and during[0][3:] == (2, "a=b")


def test_training_outside_the_main_thread(run):
    thread = threading.Thread(target=run.train, args=["--max-updates 1"])
    thread.start()
    thread.join()
    assert run.column("updates") == [1]


def test_the_logging_flags(run, capsys):
    run.train("--max-updates 1 --quiet")
    assert capsys.readouterr().err == "" and "Checkpoint 1" in run.log
    silent = run.beside("silent")
    silent.train("--max-updates 1 --no-logfile")
    assert "Checkpoint 1" in capsys.readouterr().err and not (silent.folder / "log").exists()
    run.train("--max-updates 1 --overwrite-output --loglevel ERROR")
    assert capsys.readouterr().err == "" and not any(path.read_text() for path in run.folder.glob("log"))
