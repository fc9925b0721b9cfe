"""A run whose folder is deleted or taken over."""

import json
import shutil

import pytest

from sockeye_like import RunFailed
from sockeye_like.data.text import preparing
from sockeye_like.storage import locks
from sockeye_like.tasks.text.data import TextDataModule
from sockeye_like.train import main
from test.helpers import disks
from test.helpers.faults import after_update
from test.helpers.processes import in_processes, rank, wait_until
from test.helpers.runs import contents

FLAGS = "--max-updates 10 --execution eager"
LOST = "belongs"


@pytest.fixture
def successor(run):
    """Puts another run's folder in the place of `run`'s, and tells whether that has stayed untouched."""

    class Successor:
        def __init__(self):
            self.run = run.beside("successor")
            self.run.train("--max-updates 1 --seed 2 --execution eager")

        def take_over(self, *_):
            shutil.rmtree(run.folder)
            self.run.folder.rename(run.folder)
            self.contents = contents(run.folder)

        def is_untouched(self):
            return contents(run.folder) == self.contents

    return Successor()


@pytest.mark.parametrize(
    ("update", "flags"),
    [(2, ""), (2, "--log-interval 1"), (5, ""), (7, "--no-logfile --keep-last-params 1 --decode-and-evaluate 1")],
)
def test_between_updates(run, successor, command, update, flags):
    with after_update(update, successor.take_over):
        result = command(f"train {' '.join(run.words(f'{FLAGS} {flags}'))}")
    assert result.status == 1 and LOST in result.err and "Traceback" not in result.err and successor.is_untouched()


@pytest.mark.parametrize("flags", ["", "--average-best 2", "--tensorboard-embeddings"])
def test_after_the_last_checkpoint(run, successor, flags):
    with pytest.raises(RunFailed, match=LOST):
        run.train(f"{FLAGS} --max-updates 5 {flags}", checkpoint_callback=successor.take_over)
    assert successor.is_untouched()


@pytest.mark.parametrize(
    ("owner", "name"), [(TextDataModule, "identify"), (preparing, "_splitter"), (preparing.SideWriter, "counts")]
)
def test_while_the_data_is_read_or_encoded(run, successor, monkeypatch, owner, name):
    real = getattr(owner, name)

    def overtaken(*arguments):
        monkeypatch.setattr(owner, name, real)
        successor.take_over()
        return real(*arguments)

    monkeypatch.setattr(owner, name, overtaken)
    with pytest.raises(RunFailed, match=LOST):
        run.train(f"{FLAGS} --overwrite-output")
    assert successor.is_untouched()


def test_a_deleted_folder_is_not_made_again(run):
    with after_update(2, lambda: shutil.rmtree(run.folder)), pytest.raises(RunFailed, match=LOST):
        run.train(f"{FLAGS} --log-interval 1")
    assert not run.folder.exists()


def test_a_run_from_another_machine_on_a_disk_without_locks(run, monkeypatch):
    disks.without_locks(monkeypatch)
    monkeypatch.setattr(locks, "_has_a_live_writer", lambda _: False)
    left = []

    def take_over(_):
        assert run.train(f"{FLAGS} --max-updates 6").updates == 6
        left.append(contents(run.folder))

    with pytest.raises(RunFailed, match=LOST):
        run.train(FLAGS, checkpoint_callback=take_over)
    assert [contents(run.folder)] == left


def overtaken_on_two_workers(words, folder, successor, record):
    def take_over():
        if not rank():
            wait_until(record.with_suffix(".waiting").exists)
            shutil.rmtree(folder)
            successor.rename(folder)
            record.write_text(json.dumps(sorted(map(str, contents(folder).items()))))
        record.with_suffix(".waiting").touch()
        wait_until(record.exists)

    with after_update(2, take_over):
        main(words)


def test_no_worker_writes(run, successor, tmp_path):
    words, record = run.words(f"{FLAGS} --log-interval 1"), tmp_path / "record"
    ended = in_processes(2, overtaken_on_two_workers, words, run.folder, successor.run.folder, record)
    assert ended.statuses == [1, 1] and all(LOST in console for console in ended.consoles)
    assert sorted(map(str, contents(run.folder).items())) == json.loads(record.read_text())
