"""The best checkpoint's state is kept on disk, in a file for each of the two states, and memory holds no copy."""

import gc
import re
import shutil
import zipfile

import pytest
import torch

from sockeye_like import RunFailed, UserError
from sockeye_like.training.checkpoint import store
from sockeye_like.training.checkpointer import Checkpointer
from test.helpers.disks import spoil_a_tensor
from test.helpers.faults import after_update
from test.helpers.runs import SCRIPTED, assert_same_run, scripted
from test.helpers.training import rolled_back_to

FLAGS = f"{SCRIPTED} --execution eager --learning-rate-reduce-num-not-improved 3 --keep-last-params 1"
#: The fifth checkpoint rolls back to the second.
SCORES = (1, 5, 2, 2, 2, 3, 3)


def train_to(run, last, flags="", first=1, **hooks):
    return run.train(f"{FLAGS} {flags} --max-updates {last}", metrics=scripted(*SCORES[first - 1 :]), **hooks)


def state_files(run):
    return sorted(path.name for path in (run.folder / "training_state").glob("*.pt"))


@pytest.fixture(autouse=True)
def one_state_for_each_checkpoint(monkeypatch):
    """As with the built-in metrics. A run also saves before it calls a user's, which the scripted one is."""
    monkeypatch.setattr(Checkpointer, "save_state", lambda _: None)


@pytest.fixture
def unbroken(run):
    unbroken = run.beside("unbroken")
    train_to(unbroken, 7)
    assert 2 in rolled_back_to(unbroken)
    return unbroken


@pytest.mark.parametrize("stop", [3, 5])
def test_any_one_file_may_be_damaged_or_lost(run, unbroken, stop):
    train_to(run, stop)
    names = state_files(run)
    assert len(names) == (3 if stop == 3 else 4)
    for name in names:
        victim = run.beside(f"without{names.index(name)}")
        shutil.copytree(run.folder, victim.folder, symlinks=True)
        path = victim.folder / "training_state" / name
        if stop == 3:
            spoil_a_tensor(path)
        else:
            path.unlink()
        is_newest = name.endswith(f"{stop}.pt")
        train_to(victim, 7, first=stop if is_newest else stop + 1)
        assert (name in victim.log) == (is_newest and name != "state.000005.pt")
        assert_same_run(victim, unbroken)
        assert len(state_files(victim)) == 4


def test_damage_while_the_run_lives(run, unbroken):
    def spoil(number):
        if number in (3, 5):
            spoil_a_tensor(run.folder / "training_state" / f"best.{number:06d}.pt")

    train_to(run, 7, checkpoint_callback=spoil)
    assert "best.000003.pt is damaged" in run.log and "best.000005.pt is damaged" in run.log
    assert_same_run(run, unbroken)


def test_damage_to_the_only_copy_is_never_passed_on(run, unbroken):
    with after_update(3, lambda: spoil_a_tensor(run.states()[-1])), pytest.raises(RunFailed, match="state.000002.pt"):
        train_to(run, 7)
    train_to(run, 7, first=2)
    assert_same_run(run, unbroken)


@pytest.mark.parametrize("flags", ["", "--learning-rate-scheduler-type none"])
def test_the_best_weights_are_written_again_from_the_state(run, flags):
    train_to(run, 4, flags)
    best = run.weights("params.best")
    spoil_a_tensor(run.folder / "params.00002")
    train_to(run, 4, flags)
    assert re.search(r"params\.00002 .*damaged", run.log)
    torch.testing.assert_close(run.weights("params.best"), best, rtol=0, atol=0)
    for path in (run.folder / "training_state").glob("best.*"):
        path.unlink()
    with pytest.raises(UserError, match="Every training state .*best.000004.pt"):
        train_to(run, 4, flags)


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [("", [3, 6]), ("--no-reload-on-learning-rate-reduce", [4, 4]), ("--ema-decay 0.9", [4, 8])],
)
def test_the_size_of_a_state_at_the_best_checkpoint_and_after_it(run, flags, sizes):
    train_to(run, 3, f"{flags} --transformer-feed-forward-num-hidden 23")
    for serial, size in zip((2, 3), sizes, strict=True):
        paths = (run.folder / "training_state").glob(f"*.{serial:06d}.pt")
        members = [member.file_size for path in paths for member in zipfile.ZipFile(path).infolist()]
        # Each of the two layers has two float32 matrices of this size.
        assert members.count(23 * 16 * 4) == 4 * size


@pytest.mark.long
def test_memory_holds_the_weights_and_the_optimizer_state_once(run, monkeypatch):
    """Counted on the two matrices of a shape that nothing else has, as each file is written or read."""
    counts = []

    def count():
        tensors = [tensor for tensor in gc.get_objects() if type(tensor) in (torch.Tensor, torch.nn.Parameter)]
        counts.append(len({tensor.data_ptr() for tensor in tensors if tensor.shape == (23, 16)}) / 2)

    def counting(function):
        def counted(*arguments):
            result = function(*arguments)
            if arguments[-1] != "meta":
                count()
            return result

        return counted

    for name in ("save_tensors", "load_tensors"):
        monkeypatch.setattr(store, name, counting(getattr(store, name)))
    flags = "--transformer-feed-forward-num-hidden 23"
    gc.collect()
    train_to(run, 5, flags)
    assert counts == [3] * 5 + [4]
    gc.collect()
    counts.clear()
    train_to(run, 6, flags, first=6)
    assert counts == [3, 4, 3]
