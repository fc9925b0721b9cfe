"""An update of one size on any number of workers, in passes that fit, also where memory runs out."""

import contextlib
import re
import resource
from unittest import mock

import psutil
import pytest
import torch
import yaml

from sockeye_like import Interrupted, RunFailed, UserError
from sockeye_like.device import memory
from sockeye_like.nn.transformer import EncoderLayer
from sockeye_like.tasks.arguments import read_train_settings
from sockeye_like.train import main, train
from sockeye_like.training import sizing
from test.helpers.faults import after_update, short_of_memory, signalled_after
from test.helpers.processes import in_processes, rank, succeed
from test.helpers.runs import NO_DROPOUT, TINY, Run, assert_close_run, assert_same_run, replace_preset

SGD = f"{NO_DROPOUT} --optimizer sgd --momentum 0.5 --initial-learning-rate 0.1"
#: DDP then has two buckets, and a backward pass can fail between them.
WIDE = "--transformer-feed-forward-num-hidden 16:16384"


class GlobalRun(Run):
    """An epoch has updates of 17, 17, 17 and 1 pairs."""

    usual_flags = TINY.replace("--batch-size 8", "--global-batch-size 17 --execution eager")


@pytest.fixture
def run(corpus, tmp_path):
    return GlobalRun(corpus, tmp_path / "model")


def rows_of_passes(monkeypatch):
    rows, forward = [], EncoderLayer.forward

    def counted(self, states, *rest):
        rows.extend([len(states)] * self.training)
        return forward(self, states, *rest)

    monkeypatch.setattr(EncoderLayer, "forward", counted)
    return rows


def test_any_number_of_workers_gives_the_same_weights_and_resumes_the_run(run):
    alone = run.beside("alone")
    alone.train(f"{SGD} --max-updates 9")
    succeed(3, main, run.words(f"{SGD} --max-updates 5 --execution trace"))
    run.train(f"{SGD} --max-updates 9")
    assert_close_run(run, alone)
    train(["--config", f"{run.folder}/args.yaml", "-o", str((again := run.beside("again")).folder)])
    assert_same_run(again, alone)
    assert "17 sentences, shared among 3 workers" in run.log and re.search("workers: 3 -> 1.*same", run.log)


def test_one_worker_trains_as_with_that_batch_size(run):
    sockeyes = Run(run.corpus, run.folder.with_name("sockeyes"))
    sockeyes.train("--max-updates 5 --batch-size 17 --execution eager")
    run.train("--max-updates 5")
    assert_same_run(run, sockeyes)


def test_a_cpu_keeps_to_its_fastest_size_also_with_a_typed_batch_size(run, monkeypatch):
    whole, typed = run.beside("whole"), Run(run.corpus, run.folder.with_name("typed"))
    whole.train(f"{SGD} --max-updates 5")
    monkeypatch.setattr("sockeye_like.tasks.text.job._LARGEST_CPU_PASSES", (30, 30))
    rows = rows_of_passes(monkeypatch)
    with after_update(1, rows.clear):
        run.train(f"{SGD} --max-updates 5 --loader-workers 2")
    assert_close_run(run, whole)
    assert max(rows) <= 10 and re.search(r"Passes: 4 .* 30 padded", run.log)
    typed.train("--max-updates 5 --batch-size 17 --execution eager")
    assert max(rows) <= 10 and "30 padded" in typed.log


def test_a_trial_grows_only_as_far_as_its_measure_allows(run, monkeypatch):
    """A row takes 100 bytes here, and 1,000 are free, of which a CPU may use 600."""
    rows = rows_of_passes(monkeypatch)
    gauge = mock.Mock(in_use=lambda: 0, available=lambda: 1000)
    type(gauge).peak = property(lambda _: 100 * rows[-1])
    monkeypatch.setattr(memory, "Gauge", lambda _: gauge)
    monkeypatch.setattr(sizing, "_FEW_ROWS", 2)
    run.train("--max-updates 3 --optimizer sgd")
    assert rows[:2] == [2, 6] and re.search(r"Passes: 3 .* 36 padded", run.log)


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("kind", [GlobalRun, Run])
def test_an_update_that_runs_out_of_memory_is_done_again_in_smaller_passes(corpus, tmp_path, kind, place):
    run, whole, flags = kind(corpus, tmp_path / "a"), kind(corpus, tmp_path / "b"), f"{SGD} --max-updates 6"
    whole.train(f"{flags} --execution eager")
    with short_of_memory(lambda update, rows: update >= 2 and rows > 3, place):
        run.train(f"{flags} --execution eager")
    assert_close_run(run, whole)
    assert "Update 2 ran out of memory" in run.log


def test_a_trial_that_runs_out_of_memory_cuts_before_the_first_update(run):
    with short_of_memory(lambda _, rows: rows > 9):
        run.train("--max-updates 1")
    assert re.search(r"Passes: 2 .* 54 padded", run.log)


def test_the_cut_is_kept_by_a_resume_unless_the_needs_change(run, monkeypatch):
    """With dropout. The shortage does not come again, and the launch that met it is killed."""
    unbroken = run.beside("unbroken")
    with short_of_memory(lambda update, rows: update == 2 and rows > 8):
        unbroken.train("--max-updates 9")
        with after_update(3, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
            run.train("--max-updates 9")
    with signalled_after(6), pytest.raises(Interrupted):
        run.train("--max-updates 9")
    run.train("--max-updates 9")
    assert_same_run(run, unbroken)
    rows = rows_of_passes(monkeypatch)
    run.train("--max-updates 10 --activation-checkpointing")
    assert rows[-1] == 17


def test_only_one_example_that_cannot_fit_ends_the_run_and_nothing_is_lost(run):
    unbroken = run.beside("unbroken")
    unbroken.train(f"{SGD} --max-updates 5")
    with short_of_memory(lambda update, _: update == 3), pytest.raises(RunFailed, match="one example.*--max-seq-len"):
        run.train(f"{SGD} --max-updates 5")
    assert run.train(f"{SGD} --max-updates 5").new_updates == 3
    assert_close_run(run, unbroken)


def test_an_optimizer_that_cannot_fit_is_refused_before_its_first_step(run, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda *_, **__: 1000)
    with pytest.raises(RunFailed, match="optimizer.*fsdp"):
        run.train("--dry-run")


def test_validation_that_runs_out_of_memory_goes_on_in_halves(run, monkeypatch):
    whole, forward = run.beside("whole"), EncoderLayer.forward
    whole.train("--max-updates 1")

    def starving(self, states, *rest):
        return (
            forward(self, states, *rest) if self.training or len(states) < 4 else torch.empty(2**60, dtype=torch.uint8)
        )

    monkeypatch.setattr(EncoderLayer, "forward", starving)
    run.train("--max-updates 1")
    assert_close_run(run, whole)


def test_below_the_ceiling_an_allocation_fails_where_linux_would_grant_it(monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda *_, **__: 2**27)
    found = resource.getrlimit(resource.RLIMIT_DATA)
    with pytest.raises(RuntimeError) as failure, memory.Ceiling(1).enforced(True):
        torch.empty(2**32, dtype=torch.uint8)
    assert memory.is_out_of_memory(failure.value) and resource.getrlimit(resource.RLIMIT_DATA) == found


def with_little_memory(words):
    size = psutil.Process().memory_info().vms + 2**29
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    main(words)


@pytest.mark.long
def test_a_few_long_pairs_among_short_ones_fit_into_real_limits(tmp_path):
    """Their batch would take over a gigabyte."""
    text = "".join(["a b c\n"] * 200 + ["a " * 500 + "\n"] * 64)
    for name in ("train.src", "train.trg", "val.src", "val.trg"):
        (tmp_path / name).write_text(text if "train" in name else "a b\n" * 4)
    run = Run(tmp_path, tmp_path / "model")
    succeed(1, with_little_memory, run.words("--batch-size 64 --max-seq-len 500 --max-num-epochs 1 --execution eager"))
    assert int(re.search(r"Passes: (\d+)", run.log)[1]) > 1 and run.column("updates") == [5]


def with_shortages(words, places):
    """Worker 1 fails in its first pass of update 2, and worker 0 in its last of update 3."""
    calls = []

    def when(update, rows):
        calls.extend([update] * (rows > 2))
        return rows > 2 and (update, calls.count(update)) == ((2, 1) if rank() else (3, 2))

    with short_of_memory(when, places[rank()]):
        main(words)


@pytest.mark.parametrize(
    ("flags", "places"),
    [
        (WIDE, ("backward", "forward")),
        pytest.param("--amp --amp-dtype bfloat16 --amp-level O2", ("forward", "backward"), marks=pytest.mark.long),
        pytest.param("--parallel fsdp", ("backward", "forward"), marks=pytest.mark.long),
        pytest.param("--parallel fsdp", ("forward", "backward"), marks=pytest.mark.long),
    ],
)
def test_all_workers_do_the_update_again_wherever_one_has_failed(run, flags, places):
    alone, flags = run.beside("alone"), f"{SGD} --max-updates 5 {flags}"
    alone.train(flags)
    succeed(2, with_shortages, run.words(flags), places)
    tolerance = 1e-2 if "--amp" in flags else 1e-5
    torch.testing.assert_close(run.weights(), alone.weights(), rtol=1e-4, atol=tolerance)
    assert re.findall(r"Update (\d) ran out of memory on worker (\d)", run.log) == [("2", "1"), ("3", "0")]


def short_once(words, stop_at):
    stopping = signalled_after(stop_at) if rank() == 0 else contextlib.nullcontext()
    shortage = short_of_memory(lambda update, rows: rank() == 1 and update == 2 and rows > 4, "backward")
    with shortage, stopping, contextlib.suppress(KeyboardInterrupt):
        train(words)


@pytest.mark.long
def test_three_workers_resume_bit_for_bit_after_a_shortage(run):
    unbroken, flags = run.beside("unbroken"), f"{WIDE} --max-updates 7"
    succeed(3, short_once, unbroken.words(flags), 99)
    for stop_at in (3, 99):
        succeed(3, short_once, run.words(flags), stop_at)
    assert_same_run(run, unbroken)


def starved(words):
    with short_of_memory(lambda update, rows: rank() == 1 and (update, rows) == (4, 1)):
        main(words)


@pytest.mark.long
def test_an_example_that_one_worker_cannot_fit_ends_all_with_the_run_saved(run):
    ended = in_processes(2, starved, run.words("--max-updates 5"))
    assert ended.statuses == [1, 1] and all("Out of memory on one example" in text for text in ended.consoles)
    assert run.train("--max-updates 5").new_updates == 2


def test_args_yaml_repeats_the_updates_of_a_typed_batch_size_on_other_workers(corpus, tmp_path):
    first, again = Run(corpus, tmp_path / "first"), Run(corpus, tmp_path / "again")
    succeed(2, main, first.words("--max-updates 5 --optimizer sgd"))
    train(["--config", f"{first.folder}/args.yaml", "-o", str(again.folder)])
    assert_close_run(again, first)
    train(["--config", f"{first.folder}/args.yaml", "-o", str(tmp_path / "typed"), "--batch-size", "4"])
    assert yaml.safe_load((tmp_path / "typed" / "args.yaml").read_text())["batches_per_update"] == 1


@pytest.mark.parametrize(
    ("flags", "size", "batches_on_four"),
    [
        ("", 4096, 4),
        ("--config translation/small", 2048, 1),
        ("--config translation/small --batch-size 512", 512, 4),
        ("--config translation/small --batch-size 4096", 4096, 4),
        ("--config translation/small --update-interval 2", 2048, 8),
        ("--config translation/base --update-interval 1", 4096, 4),
        ("--config FILE --global-batch-size 99", 99, 1),
    ],
)
def test_a_typed_batch_size_or_update_interval_keeps_sockeyes_meaning(run, text_file, flags, size, batches_on_four):
    file = text_file("batch_size: 4096\nupdate_interval: 3")
    settings = read_train_settings([*run.words()[:10], *flags.replace("FILE", str(file)).split()])
    assert (settings.batches_in_use.batch_size, settings.batches_in_update(4)) == (size, batches_on_four)


def test_both_kinds_of_size_exclude_each_other(run):
    with pytest.raises(UserError, match="^--global-batch-size .*--batch-size"):
        run.train("--batch-size 8")


def test_a_run_keeps_its_updates_when_its_preset_turns_to_a_global_size(run, monkeypatch, tmp_path):
    flags = TINY.replace("--batch-size 8", "--config translation/mine").split()
    replace_preset(monkeypatch, tmp_path, "translation/mine", "batch_size: 4\nupdate_interval: 2")
    train([*run.words()[:10], *flags, "--max-updates", "2"])
    (run.folder / "training_state" / "origins.json").unlink()
    replace_preset(monkeypatch, tmp_path, "translation/mine", "global_batch_size: 30")
    train([*run.words()[:10], *flags, "--max-updates", "3"])
    assert run.log.count("Effective batch size: 8 = 4 x") == 2


def test_a_resume_may_type_a_batch_size_over_the_presets_global_one(run, monkeypatch, tmp_path):
    words = [*run.words()[:10], *TINY.replace("--batch-size 8", "--config translation/mine").split()]
    replace_preset(monkeypatch, tmp_path, "translation/mine", "global_batch_size: 30")
    train([*words, "--max-updates", "1"])
    train([*words, "--max-updates", "2", "--batch-size", "5"])
    assert "Global batch size: 30" in run.log and "Effective batch size: 5 =" in run.log
