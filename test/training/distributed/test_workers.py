"""Several real processes. The functions that are no tests run in each of them."""

import contextlib
import csv
import errno
import os
import re
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sockeye_like import Metric
from sockeye_like.tasks.text.task import TranslationTask
from sockeye_like.train import main, train
from sockeye_like.training.distributed import consistency
from sockeye_like.training.distributed.ddp import DataParallel
from sockeye_like.training.distributed.process_group import _share_of_cores
from test.helpers.disks import failing
from test.helpers.faults import after_update, nan_gradients, signalled_after
from test.helpers.processes import in_processes, rank, succeed
from test.helpers.runs import assert_close_run, assert_same_run, contents, write_corpus
from test.helpers.tracing import DEFAULT_TRACER
from test.helpers.training import FLAT, rolled_back_to

SGD = "--optimizer sgd --momentum 0.5 --initial-learning-rate 0.1"


def test_two_workers_equal_one_with_update_interval_two(run):
    """With dropout, and with 7 batches an epoch and 3 in validation, so that a worker is short of one."""
    alone = run.beside("alone")
    alone.train(f"{SGD} --max-num-epochs 3 --update-interval 2")
    ended = succeed(2, main, run.words(f"{SGD} --max-num-epochs 3 --dist"))
    assert_close_run(run, alone)
    assert f"traced with {DEFAULT_TRACER} on a validation batch, then DDP over gloo" in run.log
    logs = run.folder / "secondary_worker_logs"
    assert "Checkpoint 3" in (logs / "1" / "log").read_text() and (logs / "1.log").samefile(logs / "1" / "log")
    assert "[worker 1] Worker 1 of 2" in ended.consoles[1] and "Checkpoint" not in ended.consoles[1]


def test_a_run_resumes_on_other_numbers_of_workers(run):
    alone = run.beside("alone")
    alone.train(f"{SGD} --max-updates 9 --update-interval 4")
    succeed(4, main, run.words(f"{SGD} --max-updates 3"))
    succeed(2, main, run.words(f"{SGD} --max-updates 6 --update-interval 2"))
    run.train(f"{SGD} --max-updates 9 --update-interval 4")
    assert_close_run(run, alone)
    assert re.search(r"workers: 4 -> 2.*\bsame\b", run.log)


def with_plateaus(words, stop_at):
    with signalled_after(stop_at) if rank() == 2 else contextlib.nullcontext(), contextlib.suppress(KeyboardInterrupt):
        train(words, metrics=FLAT)


@pytest.mark.long
def test_three_workers_resume_bit_for_bit_when_one_is_signalled(run):
    """From three workers on, the order of a sum matters."""
    flags = "--max-updates 12 --checkpoint-interval 3 --optimized-metric flat --decode-and-evaluate 1"
    flags += " --learning-rate-reduce-num-not-improved 2"
    unbroken = run.beside("unbroken")
    succeed(3, with_plateaus, unbroken.words(flags), 99)
    for stop_at in (4, 99):
        succeed(3, with_plateaus, run.words(flags), stop_at)
    assert "saved at update 4" in run.log and 1 in rolled_back_to(run)
    assert_same_run(run, unbroken)


def counting_exchanges(words):
    send, sent = DataParallel._all_reduce, []

    def counted(self, group, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        sent.append(bucket.is_last())
        return send(self, group, bucket)

    with (
        mock.patch.object(DataParallel, "_all_reduce", counted),
        after_update(None, lambda: print(sum(sent)) or sent.clear()),
    ):
        train(words)


@pytest.mark.long
def test_gradients_are_exchanged_once_an_update(run):
    ended = succeed(2, counting_exchanges, run.words("--max-updates 4 --update-interval 3 -q"))
    assert [console.split()[1:] for console in ended.consoles] == [["1"] * 3] * 2


@pytest.mark.long
@pytest.mark.parametrize(
    "flags",
    [
        "--gradient-compression fp16",
        "--gradient-compression bf16",
        "--amp --amp-dtype float16 --amp-level O2",
        "--amp --amp-dtype float16 --amp-level O2 --gradient-compression fp16",
    ],
)
def test_exchange_in_half_precision(run, flags):
    exact = run.beside("exact")
    exact.train(f"{SGD} --max-updates 4 --update-interval 2")
    succeed(2, main, run.words(f"{SGD} --max-updates 4 {flags}"))
    error = max((run.weights()[name] - tensor).abs().max() for name, tensor in exact.weights().items())
    assert 2e-6 < error < 5e-3


def with_one_slow_worker(words):
    loss = TranslationTask.loss
    with mock.patch.object(TranslationTask, "loss", lambda *given: time.sleep(0.25 * rank()) or loss(*given)):
        print(train(words, checkpoint_callback=lambda _: print("hook")))


@pytest.mark.eager
@pytest.mark.long
@pytest.mark.parametrize(
    "flags",
    [
        "--max-seconds 1",
        "--optimized-metric bleu --decode-and-evaluate 2 --max-num-checkpoint-not-improved 1 "
        "--checkpoint-improvement-threshold 100",
    ],
)
def test_all_stop_together_and_the_timings_show_the_slow_worker(run, flags):
    ended = succeed(2, with_one_slow_worker, run.words(f"{flags} --checkpoint-interval 2 -q"))
    assert "hook" in ended.consoles[0] and ended.consoles[0].replace("hook\n", "") == ended.consoles[1]
    fast, slow = (
        list(csv.DictReader((folder / "timings.csv").read_text().splitlines()))[-1]
        for folder in (run.folder, run.folder / "secondary_worker_logs" / "1")
    )
    assert float(slow["step_seconds"]) > float(fast["step_seconds"])
    assert "Worker 1 on" in run.log and "is a straggler" in run.log
    assert float(fast["wait_seconds"]) > float(slow["wait_seconds"])


def in_the_callers_group(words):
    dist.init_process_group("gloo")
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4))
    train(words, metrics=[Metric("slow", lambda *_: time.sleep(5) or 1.0)])
    dist.barrier()


@pytest.mark.eager
@pytest.mark.long
def test_decoding_may_outlast_the_collective_timeout_and_the_callers_group_survives(run):
    succeed(2, in_the_callers_group, run.words("--max-updates 1 --decode-and-evaluate 1"))
    assert run.column("slow-val") == [1]


def with_one_nan(words):
    with nan_gradients(lambda update: rank() == 1 and update == 2):
        main(words)


def test_a_nan_on_one_worker_makes_all_skip(run):
    succeed(2, with_one_nan, run.words("--max-updates 3 --checkpoint-interval 1"))
    torch.testing.assert_close(run.weights("params.00001"), run.weights("params.00002"), rtol=0, atol=0)
    assert "Update 2 is skipped" in run.log and run.weights()["output.bias"].isfinite().all()


def with_a_failure(words, failing_rank, how):
    def fail():
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        mishap = (lambda *_: 1 / 0) if how == "raises" else (lambda *_: torch.empty(2**60, dtype=torch.uint8))
        TranslationTask.loss = mishap

    with after_update(6, fail) if rank() == failing_rank else contextlib.nullcontext():
        main(words)


@pytest.mark.long
@pytest.mark.parametrize(
    ("failing", "how", "cause"),
    [(1, "raises", "ZeroDivisionError"), (1, "starves", "Out of memory"), (1, "killed", ""), (0, "raises", "ZeroDiv")],
)
def test_when_one_worker_fails_all_end_and_its_log_has_the_cause(run, failing, how, cause):
    ended = in_processes(2, with_a_failure, run.words("--max-updates 99 -qsw"), failing, how)
    log = (run.folder / "secondary_worker_logs" / "1.log").read_text() if failing else run.log
    assert cause in log and cause in ended.consoles[failing] and ("Traceback" in log) == bool(cause)
    assert ended.statuses[1 - failing] == 1 and "Lost contact" in ended.consoles[1 - failing]
    assert "Traceback" not in ended.consoles[1 - failing]
    assert run.train("--max-updates 7 --update-interval 2").updates == 7


def with_local_flags(commands):
    consistency._SECONDS_TO_APPEAR = 0.5
    main(commands[rank()])


@pytest.mark.long
@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("--batch-size 9", "Worker 1 .*--batch-size: 8 -> 9"),
        ("-s {other}/train.src", "Worker 1 .*training text: 52 lines"),
        ("-o {other}/model", "Worker 1 .*--output .*disk"),
        ("-vt {other}/train.trg", "has 20 lines"),
    ],
)
def test_workers_that_disagree_are_refused(run, tmp_path, second, message):
    further = ["", second.format(other=write_corpus(tmp_path / "other", seed=1))]
    ended = in_processes(2, with_local_flags, [run.words(f"--max-updates 1 {flags}") for flags in further])
    assert ended.statuses == [2, 2] and all(re.search(message, console, re.DOTALL) for console in ended.consoles)


def test_a_dry_run_on_two_workers_leaves_the_run_untouched(run):
    run.train("--max-updates 2")
    before = contents(run.folder)
    ended = succeed(2, main, run.words("--dry-run --max-updates 9 -qsw"))
    assert "would resume" in ended.consoles[0] and "16 = 8 x 2 workers" in ended.consoles[0]
    assert ended.consoles[1] == "" and contents(run.folder) == before


@pytest.mark.eager
def test_the_secondary_workers_log_flags(run):
    ended = succeed(2, main, run.words("--max-updates 1 --no-logfile --loglevel-secondary-workers DEBUG"))
    assert "[worker 1] Checkpoint 1" in ended.consoles[1]
    assert not list(run.folder.glob("*log*")) and not list(run.folder.glob("timings*"))


@pytest.mark.parametrize(
    ("others", "variable", "quota", "threads"),
    [
        ([True] * 3, "1", None, 3),
        ([True, False, False], "1", None, 6),
        ([True], "1", 4, 2),
        ([True], "1", 64, 6),
        ([True] * 3, "2", None, None),
        ([False], "1", None, None),
    ],
)
def test_cores_are_shared_out_among_the_workers_of_a_machine(monkeypatch, others, variable, quota, threads):
    monkeypatch.setattr("sockeye_like.device.devices.cores_of_quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    workers = mock.Mock(device=torch.device("cpu"))
    workers.gather = lambda local: [local, *(local if is_here else ("elsewhere", local[1]) for is_here in others)]
    assert _share_of_cores(workers) == threads


def on_a_full_disk(words):
    with mock.patch.object(consistency, "write_file", failing(errno.ENOSPC)):
        main(words)


def test_a_disk_that_is_full_at_the_start_is_explained(run):
    ended = in_processes(2, on_a_full_disk, run.words("--max-updates 1"))
    assert ended.statuses == [1, 1]
    assert all("No space left" in console and "Traceback" not in console for console in ended.consoles)
