import os
import re
import shutil
import signal

import pytest
import torch

from sockeye_like import Interrupted, UserError, load
from sockeye_like.search import beam
from sockeye_like.train import main
from test.helpers.faults import after_update, signalled_after
from test.helpers.processes import in_processes
from test.helpers.runs import Run, assert_same_run, contents, write_corpus
from test.helpers.training import FLAT, HALF, launches, rolled_back_to

pytestmark = pytest.mark.eager

#: No checkpoint after the first improves, so every second one cuts the rate and rolls back.
PLATEAUS = "--optimized-metric flat --decode-and-evaluate 1 --learning-rate-reduce-num-not-improved 2"

SETTINGS = [
    "--learning-rate-scheduler-type none --optimizer sgd --momentum 0.9 --execution trace",
    "--learning-rate-scheduler-type inv-sqrt-decay --learning-rate-warmup 9 --optimizer adamw --weight-decay 0.1",
    "--learning-rate-scheduler-type linear-decay --learning-rate-warmup 9 --update-interval 2 --batch-type word -b 30",
    "--learning-rate-scheduler-type cosine-decay --max-num-epochs 3 --optimizer muon --r-drop 2 --loader-workers 2",
    "--learning-rate-scheduler-type warmup-stable-decay --ema-decay 0.9 --amp --amp-dtype bfloat16 --amp-level O2",
    f"{PLATEAUS} --keep-last-params 1 --execution trace",
    f"{PLATEAUS} --optimizer muon --ema-decay 0.9",
    f"{PLATEAUS} --optimizer sgd --momentum 0.9 --amp --amp-dtype bfloat16 --amp-level O2",
    *(f"{precision} --gradient-clipping-type norm" for precision in HALF),
]


def train(run, flags):
    return run.train(f"--checkpoint-interval 3 --max-updates 20 {flags}", metrics=FLAT if "flat" in flags else ())


class Crash(BaseException):
    pass


def crash():
    raise Crash


@pytest.mark.long
@pytest.mark.parametrize("flags", SETTINGS)
def test_a_run_that_is_stopped_in_every_way_equals_an_unbroken_one(run, flags):
    """Update 7 ends an epoch; 9 is due a checkpoint, and on a plateau a rollback."""
    unbroken = run.beside("unbroken")
    train(unbroken, flags)
    with signalled_after(2), pytest.raises(Interrupted):
        train(run, flags)
    train(run, f"{flags} --max-updates 7")
    with signalled_after(9), pytest.raises(Interrupted):
        train(run, flags)
    for update in (11, 17):
        with after_update(update, crash), pytest.raises(Crash):
            train(run, flags)
    train(run, flags)
    assert_same_run(run, unbroken)
    assert run.checkpoints_kept() == unbroken.checkpoints_kept()
    assert (1 in rolled_back_to(run)) == ("flat" in flags)


def command_with_signal(words, update, number):
    with signalled_after(update, number):
        main(words)


def test_real_processes_ended_by_each_signal(run):
    unbroken, words = run.beside("unbroken"), run.words("--max-updates 20")
    unbroken.train("--max-updates 20")
    for update, number in ((3, signal.SIGTERM), (7, signal.SIGUSR1), (12, signal.SIGINT)):
        ended = in_processes(1, command_with_signal, words, update, number)
        assert ended.statuses == [128 + number] and "Traceback" not in ended.consoles[0]
        assert re.search(rf"{number.name}.*saved.*update {update}\b.*resume", ended.consoles[0])
    assert run.column("updates") == [5, 10]
    assert in_processes(1, command_with_signal, words, 17, signal.SIGKILL).statuses == [-signal.SIGKILL]
    assert in_processes(1, main, words).statuses == [0]
    assert_same_run(run, unbroken)


def test_a_second_ctrl_c_stops_at_once(run):
    def twice():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    with after_update(2, twice), pytest.raises(Interrupted, match="last save"):
        run.train("--max-updates 5")
    assert run.states() == []


def test_a_signal_cuts_checkpoint_decoding_short(run, monkeypatch):
    unbroken, flags = run.beside("unbroken"), "--max-updates 6 --decode-and-evaluate -1"
    unbroken.train(flags)
    steps = []
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="saved at update 5"):
        likeliest = beam.likeliest
        patch.setattr(beam, "likeliest", lambda *given: steps.append(os.kill(os.getpid(), 15)) or likeliest(*given))
        run.train(flags)
    assert len(steps) == 1 and run.rows() == []
    run.train(flags)
    assert_same_run(run, unbroken)


def test_a_finished_run_says_so_and_a_lowered_limit_is_not_trained_past(run):
    first = run.train("--max-updates 7")
    assert run.train("--max-updates 7") == run.train("--max-updates 2") == first
    assert [launch["updates"] for launch in launches(run)] == [7, 0, 0] and run.log.count("Nothing is left") == 2


def test_max_checkpoints_counts_further_ones_except_after_an_interruption(run):
    assert run.train("--max-checkpoints 1").checkpoint == 1
    with signalled_after(12), pytest.raises(Interrupted):
        run.train("--max-checkpoints 2")
    assert run.train("--max-checkpoints 2").checkpoint == 3


def test_a_schedule_keeps_its_length(run):
    run.train("--learning-rate-scheduler-type linear-decay --max-updates 20 --max-checkpoints 1")
    run.train("--learning-rate-scheduler-type linear-decay --max-updates 10")
    assert run.column("learning-rate") == [0.0075, 0.005]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--initial-learning-rate 0.5", "--initial-learning-rate: 0.01 -> 0.5"),
        ("--transformer-model-size 32", "--transformer-model-size: 16:16 -> 32:32"),
        ("-s {other}/train.src -t {other}/train.trg", r"training text: 52 lines with digest \w+ -> 52 lines"),
        ("-vs {other}/val.src", "validation text: 20 lines"),
        ("--source-vocab {model}/vocab.src.0.json", "--source-vocab: unset -> digest"),
    ],
)
def test_another_run_is_refused_with_old_and_new_values(run, tmp_path, flags, message):
    run.train("--max-updates 2")
    before = contents(run.folder / "training_state")
    flags = flags.format(other=write_corpus(tmp_path / "other", seed=1), model=run.folder)
    with pytest.raises(UserError, match=f"(?s){message}.*--overwrite-output"):
        run.train(f"--max-updates 4 {flags}")
    assert contents(run.folder / "training_state") == before


def test_a_moved_run_goes_on_with_other_settings_and_says_which(run, tmp_path):
    run.train("--max-updates 3")
    moved = Run(shutil.copytree(run.corpus, tmp_path / "moved corpus"), run.folder.rename(tmp_path / "möved"))
    assert len(load(moved.folder).translate(["a b"])) == 1
    state = moved.train(
        "--max-num-epochs 1 -b 4 --amp --amp-dtype bfloat16 --loglevel DEBUG --use-cpu --update-interval 2"
    )
    for line in ("at update 3", "--batch-size: 8 -> 4", "--amp: false -> true", "update: 1 -> 2"):
        assert line in moved.log
    assert state.updates > 3 and torch.load(moved.states()[-1], weights_only=True)["progress"]["samples"] == 52


def test_a_deleted_copy_of_the_corpus_is_made_again(run):
    unbroken = run.beside("unbroken")
    unbroken.train("--max-updates 6 --subword bpe")
    run.train("--max-updates 3 --subword bpe")
    shutil.rmtree(run.folder / "training_state" / "data")
    run.train("--max-updates 6 --subword bpe")
    assert_same_run(run, unbroken)
