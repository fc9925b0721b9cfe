"""Failures of the disk and of the process in the middle of a save."""

import contextlib
import errno
import itertools
import os
import resource
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

from sockeye_like import RunFailed, UserError
from sockeye_like.storage.files import OWNER_NAME
from sockeye_like.train import main
from sockeye_like.training.checkpointer import Checkpointer
from test.helpers.faults import after_update
from test.helpers.processes import in_processes
from test.helpers.runs import assert_same_run
from test.helpers.training import resumed_at

FLAGS = "--checkpoint-interval 2 --keep-last-params 1 --decode-and-evaluate 1 --execution eager --max-updates 8 -q"
OPERATIONS = [(Path, "open"), (os, "fsync"), (os, "replace"), (os, "symlink"), (os, "unlink")]


@contextlib.contextmanager
def watching_one_save(before_operation):
    """Calls `before_operation` with each file operation of the first save, but for the checks of ownership."""
    save, saves = Checkpointer.save_checkpoint, itertools.count()

    def watched(owner, name):
        real, busy = getattr(owner, name), []

        def operation(*arguments, **options):
            if not busy and not (owner is Path and arguments[0].name == OWNER_NAME):
                busy.append(True)
                try:
                    before_operation(name, arguments)
                finally:
                    busy.clear()
            return real(*arguments, **options)

        return mock.patch.object(owner, name, operation)

    def watched_save(*arguments):
        with contextlib.ExitStack() as patches:
            for owner, name in OPERATIONS if next(saves) == 0 else []:
                patches.enter_context(watched(owner, name))
            return save(*arguments)

    with mock.patch.object(Checkpointer, "save_checkpoint", watched_save):
        yield


@pytest.fixture
def unbroken(run):
    unbroken = run.beside("unbroken")
    unbroken.train(FLAGS)
    run.train(f"{FLAGS} --max-updates 4")
    return unbroken


def assert_recovers(run, unbroken):
    assert run.weights("params.best")
    run.train(FLAGS)
    assert_same_run(run, unbroken)
    assert run.checkpoints_kept() == unbroken.checkpoints_kept() and not list(run.folder.rglob("*.partial"))


@pytest.mark.long
def test_a_crash_at_each_file_operation_of_a_checkpoint(run, unbroken):
    """A killed process leaves the folder as it is at that instant, less what was not synced. So does a copy."""
    crashes, copying = [], []

    def freeze(*_):
        if not copying:
            copying.append(True)
            crashes.append(run.beside(f"crash{len(crashes)}"))
            shutil.copytree(run.folder, crashes[-1].folder, symlinks=True)
            copying.clear()

    with watching_one_save(freeze):
        run.train(FLAGS)
    assert len(crashes) > 25
    for crashed in crashes:
        assert_recovers(crashed, unbroken)


@pytest.mark.long
def test_a_full_disk_at_each_file_operation_of_a_checkpoint(run, unbroken):
    for failing in itertools.count():
        victim, operations = run.beside(f"full{failing}"), itertools.count()
        shutil.copytree(run.folder, victim.folder, symlinks=True)

        def fail(*_, failing=failing, operations=operations):
            if next(operations) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with watching_one_save(fail):
                victim.train(FLAGS)
        except RunFailed as error:
            assert "No space left on device" in str(error)
        else:
            break
        assert_recovers(victim, unbroken)
    assert failing > 25


def test_a_state_is_synced_then_renamed_before_anything_follows_from_it(run, unbroken):
    calls = []
    with watching_one_save(lambda name, arguments: calls.append((name, os.path.basename(str(arguments[-1]))))):
        run.train(FLAGS)
    commit = calls.index(("replace", "state.000003.pt"))
    assert calls[commit - 1][0] == calls[commit + 1][0] == "fsync"
    assert not [call for call in calls[:commit] if call[0] == "unlink" or "params" in call[1]]


def command_on_a_small_disk(words):
    def shrink():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    with after_update(5, shrink):
        main(words)


def test_a_real_write_that_fails_half_way(run, unbroken):
    ended = in_processes(1, command_on_a_small_disk, run.words(FLAGS))
    assert ended.statuses == [1] and "File too large" in ended.consoles[0] and "Traceback" not in ended.consoles[0]
    assert_recovers(run, unbroken)


@pytest.mark.parametrize("damage", ["empty", "cut", "one bit"])
def test_a_damaged_newest_state_falls_back_to_the_one_before(run, unbroken, damage):
    sound, newest = run.states()
    content = bytearray(newest.read_bytes())
    content[content.index(run.weights()["output.bias"].numpy().tobytes())] ^= 1
    newest.write_bytes({"empty": b"", "cut": newest.read_bytes()[:5000], "one bit": content}[damage])
    run.train(f"{FLAGS} --max-updates 4")
    assert f"WARNING {newest} is damaged" in run.log and resumed_at(run) == [2]
    assert sound in run.states() and newest not in run.states()
    assert_recovers(run, unbroken)


def test_with_every_state_damaged_nothing_is_lost(run):
    run.train(FLAGS)
    for path in run.states():
        path.write_bytes(b"")
    with pytest.raises(UserError, match="Every training state .* is damaged"):
        run.train(FLAGS)
    assert run.weights("params.best")


def test_a_newer_state_is_refused(run):
    run.train(FLAGS)
    torch.save({"format": 4}, run.states()[-1])
    with pytest.raises(UserError, match="has format 4"):
        run.train(FLAGS)
