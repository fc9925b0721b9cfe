import contextlib
import errno
import re
import threading
from unittest import mock

import pytest
import torch

from sockeye_like import Interrupted, RunFailed
from sockeye_like.device import memory
from sockeye_like.train import train
from sockeye_like.training.checkpoint import background, store
from test.helpers.faults import after_update, signalled_after
from test.helpers.processes import TIMEOUT, succeed
from test.helpers.runs import assert_same_run
from test.helpers.training import FLAT, resumed_at, rolled_back_to

pytestmark = pytest.mark.eager

FLAGS = "--max-updates 12 --checkpoint-interval 3 --ema-decay 0.9 --keep-last-params 2"
#: No checkpoint after the first improves, so the third rolls back to the first.
ROLLING_BACK = f"{FLAGS} --optimized-metric flat --decode-and-evaluate 1 --learning-rate-reduce-num-not-improved 2"


@contextlib.contextmanager
def slow_disk(failure=None, available=2**40):
    """The state counts as large, and a thread can write it only after one more update. Gives a flag for each commit."""
    commit, updated, in_background = store.StateFiles.commit, threading.Event(), []
    start = background.BackgroundWriter.start

    def starting(*arguments):
        updated.clear()
        start(*arguments)

    def held(*arguments):
        in_background.append(threading.current_thread() is not threading.main_thread())
        if in_background[-1]:
            assert updated.wait(TIMEOUT)
            if failure:
                raise failure
        commit(*arguments)

    with (
        mock.patch.multiple(background, LARGE_BYTES=0, available_memory=lambda: available),
        mock.patch.object(background.BackgroundWriter, "start", starting),
        mock.patch.object(store.StateFiles, "commit", held),
        after_update(None, updated.set),
    ):
        yield in_background


def stopped_once(words):
    for stop in (4, 99):
        with slow_disk(), signalled_after(stop), contextlib.suppress(Interrupted):
            train(words, metrics=FLAT)


def both_ways(plain, slow):
    train(plain, metrics=FLAT)
    stopped_once(slow)


@pytest.mark.long
@pytest.mark.parametrize(("workers", "flags"), [(1, ""), (2, ""), (2, "--parallel fsdp")])
def test_what_is_written_while_training_goes_on_is_the_checkpoints_own(run, workers, flags):
    plain = run.beside("plain")
    succeed(workers, both_ways, *(launch.words(f"{ROLLING_BACK} {flags}") for launch in (plain, run)))
    assert "background" in run.log.replace(str(run.folder), "") and "background" not in plain.log.replace(
        str(plain.folder), ""
    )
    assert 1 in rolled_back_to(run) and resumed_at(run) == [4]
    assert_same_run(run, plain)
    assert run.checkpoints_kept() == plain.checkpoints_kept()


def test_only_the_last_checkpoint_is_awaited_unless_there_are_hooks_or_memory_is_short(run):
    with slow_disk() as in_background:
        run.train(FLAGS)
    assert in_background == [True, True, True, False]
    with slow_disk(available=1000) as in_background:
        run.beside("short").train(FLAGS)
    assert in_background == [False] * 4 and re.search(r"\bstall.*memory", run.beside("short").log)
    hooked, seen = run.beside("hooked"), []
    with slow_disk():
        hooked.train(FLAGS, callbacks=[lambda event: seen.append((event.params_path.exists(), len(hooked.rows())))])
    assert seen == [(True, number) for number in (1, 2, 3, 4)]


def test_a_full_disk_ends_the_run(run):
    run.train(f"{FLAGS} --max-updates 3")
    with slow_disk(OSError(errno.ENOSPC, "No space left")), pytest.raises(RunFailed, match="No space left"):
        run.train(FLAGS)
    assert run.column("updates") == [3]
    run.train(FLAGS)
    assert run.column("updates") == [3, 6, 9, 12]


def test_an_error_in_a_later_update_lets_the_writing_end(run):
    with slow_disk(), after_update(4, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        run.train(FLAGS)
    assert run.column("updates") == [3] and run.weights("params.best")
    assert torch.load(run.states()[-1], weights_only=True)["progress"]["updates"] == 3


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"memory.max": "max", "memory.stat": "anon 5"}, 4096),
        ("0::/job/step", {"job/memory.max": "1000", "job/memory.stat": "anon 100\nfile 800\nshmem 10"}, 890),
        ("4:memory:/docker/1", {"memory/memory.limit_in_bytes": "500", "memory/memory.stat": "total_rss 20"}, 480),
    ],
)
def test_available_memory_within_a_limit(tmp_path, memberships, files, expected):
    for name, text in (files | {"cgroup": memberships}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    with (
        mock.patch.multiple(memory, _PROCESS_CGROUPS=tmp_path / "cgroup", _CGROUPS=tmp_path),
        mock.patch("psutil.virtual_memory", lambda: mock.Mock(available=4096)),
    ):
        assert memory.available_memory() == expected
