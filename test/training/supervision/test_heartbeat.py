"""No job hangs, and slow work is no failure. The functions that are no tests run in each worker."""

import contextlib
import ctypes
import mmap
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

from sockeye_like import Metric, RunFailed
from sockeye_like.tasks.text.data import TextDataModule
from sockeye_like.train import main, train
from test.helpers.faults import after_update, hang, impatient_watchdog
from test.helpers.processes import in_processes, rank, succeed

TIMEOUT = 3
FLAGS = f"--worker-timeout {TIMEOUT} --max-updates 9 --execution eager"


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def with_a_mishap(words, victim, mishap):
    mishap = after_update(7, mishap) if rank() == victim else contextlib.nullcontext()
    with impatient_watchdog(exit_after=2), mishap:
        main(words)


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1])
def test_a_frozen_worker_is_named_and_killed(run, victim):
    ended = in_processes(2, with_a_mishap, run.words(FLAGS), victim, freeze)
    assert (ended.statuses[victim], ended.statuses[1 - victim]) == (-signal.SIGKILL, 1), ended.consoles
    for text in (run.log, ended.consoles[1 - victim]):
        assert re.search(rf"Worker {victim} \(process \d+ on \S+\).*heartbeat.* 3 seconds", text)
    assert ("saved at update 7" in run.log) == bool(victim)


@pytest.mark.long
def test_a_deadlocked_worker_is_named_with_its_stack(run):
    ended = in_processes(3, with_a_mishap, run.words(FLAGS), 2, hang)
    assert ended.statuses == [1, 1, 1] and "saved at update 7" in run.log
    assert re.search(r"(?s)Worker 2 \([^)]*\) made no progress.*Worker 2 [^\n]* last seen at.*in hang", run.log)


def test_a_single_process_is_watched_when_the_flag_is_given(run):
    with pytest.raises(RunFailed, match=r"Worker 0 .*progress.* 1 second.*saved.*update 5\b"):
        run.train(f"{FLAGS} --worker-timeout 1", callbacks=[hang])
    assert "in hang" in run.log


def without_worker_one(words):
    if rank() != 1:
        main(words)


@pytest.mark.long
def test_a_worker_that_never_joins_is_named(run):
    ended = in_processes(3, without_worker_one, run.words(FLAGS))
    assert ended.statuses == [1, 0, 1]
    assert all(re.search(r"Worker 1 \D*join\D* 3 seconds", ended.consoles[index]) for index in (0, 2))


def for_longer_than_the_timeout(work):
    end = time.monotonic() + 1.4 * TIMEOUT
    while time.monotonic() < end:
        work()
    return 1.0


def download():
    """As a hub's client does: in another thread, and with hardly any CPU time."""
    with open(os.devnull, "wb", buffering=0) as file, ThreadPoolExecutor() as pool:
        pool.submit(for_longer_than_the_timeout, lambda: (time.sleep(0.05), file.write(bytes(2**13)))).result()


def compute_without_releasing_the_gil(*_):
    """This lock spins. Another thread cannot run Python meanwhile, so a child process undoes it."""
    memory = mmap.mmap(-1, 64)
    lock, library = ctypes.byref(ctypes.c_int.from_buffer(memory)), ctypes.PyDLL(None)
    library.pthread_spin_init(lock, 1)
    library.pthread_spin_lock(lock)
    if not os.fork():
        time.sleep(1.4 * TIMEOUT)
        library.pthread_spin_unlock(lock)
        os._exit(0)
    library.pthread_spin_lock(lock)
    return 1.0


def with_slow_work(words):
    prepare = TextDataModule.prepare
    metrics = [
        Metric("slow", lambda *_: for_longer_than_the_timeout(int)),
        Metric("c", compute_without_releasing_the_gil),
    ]
    with mock.patch.object(TextDataModule, "prepare", lambda *given: download() or prepare(*given)):
        train(words, metrics=metrics)


@pytest.mark.long
def test_slow_work_is_no_failure(run):
    succeed(2, with_slow_work, run.words(f"{FLAGS} --max-updates 1 --decode-and-evaluate 1"))
    assert run.column("slow-val") == run.column("c-val") == [1]


def raising(words, log):
    def look(*_):
        print(f"logged before teardown: {'ZeroDivisionError' in log.read_text()}", flush=True)

    with mock.patch.object(dist, "destroy_process_group", look), after_update(2, lambda: 1 / (1 - rank())):
        main(words)


@pytest.mark.long
def test_a_worker_that_raises_logs_before_any_teardown_and_the_primary_saves(run):
    log = run.folder / "secondary_worker_logs" / "1.log"
    ended = in_processes(2, raising, run.words("--max-updates 9 --execution eager"), log)
    assert ended.statuses == [1, 1] and "teardown: True" in ended.consoles[1] and "False" not in ended.consoles[1]
    assert re.search("Worker 1 failed: ZeroDivisionError.*saved at update 2", run.log)
