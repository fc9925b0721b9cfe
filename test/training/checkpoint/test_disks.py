"""Disks without links, locks or fsync, folders that were copied, and disks that fill up."""

import errno
import os
import resource
import shutil
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sockeye_like import UserError, load
from sockeye_like.storage import locks
from sockeye_like.storage.reports import GrowingFile
from sockeye_like.storage.weights import BestLink
from sockeye_like.train import main
from test.helpers import disks
from test.helpers.faults import after_update
from test.helpers.processes import succeed
from test.helpers.runs import SCRIPTED, assert_same_run, scripted
from test.helpers.training import resumed_at

FLAGS = f"{SCRIPTED} --execution eager"


def is_best(run, name):
    return (run.folder / "params.best").read_bytes() == (run.folder / name).read_bytes()


def test_a_disk_without_links_locks_and_fsync(run, command, corpus, tmp_path, monkeypatch):
    usual = run.beside("usual")
    usual.train(f"{FLAGS} --max-updates 4", metrics=scripted(1, 5, 7, 2))
    for take_away in (disks.without_links, disks.without_locks, disks.without_fsync):
        take_away(monkeypatch)
    run.train(f"{FLAGS} --max-updates 2", metrics=scripted(1, 5))
    assert [run.log.count(words) for words in ("no file locks", "support fsync", "params.best is a copy")] == [1, 1, 1]
    run.train(f"{FLAGS} --max-updates 4", metrics=scripted(7, 2))
    assert_same_run(run, usual)
    assert is_best(run, "params.00003") and not (run.folder / "params.best").is_symlink()
    disks.spoil_a_tensor(run.folder / "params.best")
    run.train(f"{FLAGS} --max-updates 4", metrics=scripted(0))
    assert is_best(run, "params.00003")
    assert (
        command(f"prepare_data -s {corpus}/train.src -t {corpus}/train.trg --shared-vocab -o {tmp_path}/d").status == 0
    )
    assert run.beside("prepared").train(f"--prepared-data {tmp_path}/d --max-updates 1 --execution eager").updates == 1


def test_without_links_a_dropped_provisional_best_gives_way(run, monkeypatch):
    disks.without_links(monkeypatch)
    run.train(f"{FLAGS} --checkpoint-interval 2 --max-updates 3", metrics=scripted(5, 9))
    assert is_best(run, "params.00002")
    run.train(f"{FLAGS} --checkpoint-interval 2 --max-updates 4", metrics=scripted(1))
    assert is_best(run, "params.00001")


def command_on_a_plain_disk(words):
    for take_away in (disks.without_links, disks.without_locks):
        take_away(pytest.MonkeyPatch())
    main(words)


def test_two_workers_on_such_a_disk(run):
    succeed(2, command_on_a_plain_disk, run.words("--max-updates 1 --execution eager"))
    logs = run.folder / "secondary_worker_logs"
    assert "See 1/log" in (logs / "1.log").read_text() and "Checkpoint 1" in (logs / "1" / "log").read_text()


def test_without_locks_a_second_writer_on_this_machine_is_still_refused(tmp_path, monkeypatch):
    disks.without_locks(monkeypatch)
    with locks.writing(tmp_path, ""):
        for lock in (locks.writing, locks.reading):
            with pytest.raises(UserError, match="in use"), lock(tmp_path, "in use"):
                pass
    with locks.reading(tmp_path, ""), locks.reading(tmp_path, ""), locks.writing(tmp_path, "") as sign:
        assert sign()


COPIES = {
    "the name": lambda path, name: path.write_text(name),
    "an SMB share's stub": lambda path, name: path.write_text(f"XSym\n0012\n{'0' * 32}\n{name}\n".ljust(1067)),
    "a plain copy": lambda path, name: shutil.copy(path.with_name(name), path),
    "an empty file": lambda path, name: path.touch(),
    "nothing": lambda path, name: None,
}


def test_a_folder_that_was_copied(run, command):
    run.train(f"{FLAGS} --max-updates 2", metrics=scripted(5, 1))
    expected = load(run.folder).score(["a b"], ["B A"])
    for number, make in enumerate(COPIES.values()):
        copy = run.beside(f"copy{number}")
        shutil.copytree(run.folder, copy.folder, ignore=shutil.ignore_patterns("params.best", ".*"))
        make(copy.folder / "params.best", "params.00001")
        for path in copy.folder.rglob("*"):
            os.utime(path, (0, 0))
        assert load(copy.folder).score(["a b"], ["B A"]) == expected
        assert command(f"average {copy.folder}/params.best -o {copy.folder}/mean").status == 0
        copy.train(f"{FLAGS} --max-updates 2", metrics=scripted(0))
        assert os.readlink(copy.folder / "params.best") == "params.00001" and resumed_at(copy) == [2]


@pytest.mark.parametrize("has_links", [True, False])
def test_a_users_average_in_a_copied_folder_stays_until_there_is_a_new_best(run, command, monkeypatch, has_links):
    run.train(f"{FLAGS} --max-updates 2", metrics=scripted(1, 5))
    command(f"average {run.folder}/params.00001 {run.folder}/params.00002 -o {run.folder}/params.best")
    average, copy = run.weights("params.best"), run.beside("copy")
    shutil.copytree(run.folder, copy.folder)
    if not has_links:
        disks.without_links(monkeypatch)
    copy.train(f"{FLAGS} --max-updates 3", metrics=scripted(2))
    torch.testing.assert_close(copy.weights("params.best"), average, rtol=0, atol=0)
    copy.train(f"{FLAGS} --max-updates 4", metrics=scripted(9))
    assert is_best(copy, "params.00004")


def test_a_new_best_replaces_a_users_file_even_after_a_crash(tmp_path):
    for name in ("params.00001", "params.00002", "mine"):
        torch.save({name: torch.ones(1)}, tmp_path / name)
    BestLink(tmp_path).point_to("params.00001", is_news=True)
    (tmp_path / "mine").replace(tmp_path / "params.best")
    BestLink(tmp_path).point_to("params.00002", is_news=False)
    assert os.readlink(tmp_path / "params.best") == "params.00002"


def test_a_copy_without_its_empty_state_folder_starts_again_unless_it_has_trained(run):
    run.train("--max-updates 1 --execution eager")
    shutil.rmtree(run.folder / "training_state")
    (run.folder / "params.best").unlink()
    with pytest.raises(UserError, match=r"\btrained\b.*--overwrite-output"):
        run.train("--max-updates 1")
    (run.folder / "params.00001").unlink()
    assert run.train("--max-updates 1 --execution eager").updates == 1


def command_on_a_disk_that_fills_for_a_while(words):
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    # The limit is for every file, and the console is one.
    console, pipe = os.dup(2), os.pipe()
    os.dup2(pipe[1], 2)
    try:
        with (
            after_update(2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50, most))),
            after_update(15, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))),
        ):
            main(words)
    finally:
        os.write(console, os.read(pipe[0], 2**16))


def test_a_disk_that_fills_between_checkpoints(run):
    words = run.words("--max-updates 20 --checkpoint-interval 20 --log-interval 1 --execution eager")
    for console in succeed(2, command_on_a_disk_that_fills_for_a_while, words).consoles:
        assert console.count("File too large") == 1 and "Traceback" not in console
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 21))
    assert all(f"Update {update}," in run.log for update in range(1, 21))
    assert len((run.folder / "timings.csv").read_text().splitlines()) == 21


def test_each_outage_gets_a_warning_and_what_is_held_back_is_bounded(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("sockeye_like.storage.reports._MOST_BYTES_HELD", 4)
    file = GrowingFile(tmp_path / "report")
    for _ in range(2):
        with monkeypatch.context() as full:
            full.setattr("pathlib.Path.open", disks.failing(errno.ENOSPC))
            for record in (b"ab", b"cd", b"ef"):
                file.append(record)
        file.flush()
    assert file.path.read_bytes() == b"abcdabcd" and caplog.text.count("No space left") == 2
