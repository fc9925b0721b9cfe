import re
import tempfile

import pytest

from sockeye_like import Metric, RunFailed, UserError
from sockeye_like.train import train
from test.helpers.runs import contents


def test_it_reports_and_keeps_nothing(run, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    run.train("--dry-run --update-interval 3 --max-seq-len 4 --max-updates 9")
    report = capsys.readouterr().out
    layer_norms, attention, feed_forward, embeddings = 2 * 16, 4 * 16 * 16, 2 * (16 * 16 + 16), 24 * 16 + 24
    encoder, decoder = 3 * layer_norms + attention + feed_forward, 4 * layer_norms + 2 * attention + feed_forward
    for line in (
        "over --max-seq-len 4:4",
        f"Parameters: {encoder + decoder + embeddings:,} total, {encoder:,} encoder, {decoder:,} decoder",
        "0 frozen",
        "Effective batch size: 24 =",
        "traced with",
        "Stopping: after 9 updates",
        "Trial update:",
        "would not resume",
    ):
        assert line in report
    assert list(tmp_path.glob("model")) == list(tmp_path.glob("sockeye-like-*")) == []


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        ("--max-updates 9", "Changed: --max-updates: 5 -> 9"),
        ("--max-updates 5", r"Output:.*update 5\b.*\bend\b"),
        ("--overwrite-output", r"Output:.*\bdelet"),
    ],
)
def test_it_takes_no_lock_and_leaves_a_live_run_untouched(run, capsys, flags, verdict):
    snapshots = []

    def dry_run(_):
        snapshots.append(contents(run.folder / "training_state"))
        run.train(f"--dry-run {flags}")
        snapshots.append(contents(run.folder / "training_state"))

    run.train("--max-updates 5", checkpoint_callback=dry_run)
    assert snapshots[0] == snapshots[1] and re.search(verdict, capsys.readouterr().out)
    before = contents(run.folder)
    run.train(f"--dry-run {flags}")
    assert contents(run.folder) == before


def test_it_tells_that_a_run_would_not_resume(run):
    run.train("--max-updates 1")
    with pytest.raises(UserError, match="cannot be resumed"):
        run.train("--dry-run --num-layers 2")


def megabytes(report, pattern):
    return float(re.search(rf"{pattern}([\d.,]+) MB", report)[1].replace(",", ""))


@pytest.mark.parametrize("flags", ["--keep-last-params 2 --ema-decay 0.9 --average-best 2", "--dtype float16"])
def test_the_disk_that_it_foretells_is_what_the_run_then_takes(run, capsys, flags):
    flags += " --transformer-feed-forward-num-hidden 4096 --max-updates 4 --checkpoint-interval 1 --execution eager"
    flags += " --learning-rate-scheduler-type none --initial-learning-rate 0.001"
    run.train(f"{flags} --dry-run")
    foretold = megabytes(capsys.readouterr().out, "Disk: ")
    run.train(flags)
    taken = sum(path.lstat().st_size for path in run.folder.rglob("*") if path.is_file())
    assert foretold == pytest.approx(taken / 2**20, rel=0.05)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--max-num-epochs 3", r"first checkpoint .*update 5\); the end after \d.*update 21\)"),
        ("", r"early stopping not before .*update 55\); no upper limit"),
        ("--max-updates 90 --max-num-checkpoint-not-improved 2", r"update 15\); the end after at most .*update 90\)"),
        ("--learning-rate-scheduler-type inv-sqrt-decay --learning-rate-warmup 400", r"Peak learning rate: 0.0005\n"),
    ],
)
def test_it_tells_where_the_run_ends_and_the_rate_peaks(run, capsys, flags, expected):
    run.train(f"--dry-run --execution eager {flags}")
    report = capsys.readouterr().out
    assert re.search(expected, report) and re.search(r"Memory: .* of .*\nSpeed: [\d.]+ s an update", report)


def test_the_checkpoint_of_the_first_weights_does_not_put_the_end_off(run, capsys):
    run.train("--max-updates 1 --execution eager")
    tuned, flags = run.beside("tuned"), f"--finetune {run.folder} --max-checkpoints 1 --execution eager"
    tuned.train(f"{flags} --dry-run")
    foretold = re.search(r"the end after .*update (\d+)", capsys.readouterr().out)[1]
    assert int(foretold) == tuned.train(flags).updates == 5


@pytest.mark.parametrize("schedule", ["linear-decay", "cosine-decay", "noam", "warm-hold-decay"])
def test_the_peak_is_the_highest_rate_that_the_run_has(run, capsys, schedule):
    flags = f"--learning-rate-scheduler-type {schedule} --learning-rate-warmup 9 --max-updates 12 --execution eager"
    run.train(f"{flags} --dry-run")
    foretold, rates = float(re.search("Peak learning rate: (.*)", capsys.readouterr().out)[1]), []
    run.train(
        f"{flags} --log-interval 1", update_callbacks=[lambda event: rates.append(event.metrics["learning-rate"])]
    )
    assert foretold == pytest.approx(max(rates), rel=0.01)


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--max-updates 1", None),
        (
            "--learning-rate-scheduler-type inv-sqrt-decay --initial-learning-rate 5e-4"
            " --learning-rate-warmup 4000 --dry-run",
            r"7.91e-06.* 0.0316\b",
        ),
        ("--initial-learning-rate 2e4 --max-updates 1 --dry-run", r"2e\+04"),
        ("--max-updates 2 --learning-rate-warmup 50", "--learning-rate-warmup"),
        ("--max-updates 2 --average-best 8", "--average-best .* 1 checkpoint"),
        ("--max-updates 2 --max-num-checkpoint-not-improved 3", "Early stopping .* 1 checkpoint"),
        ("--checkpoint-interval 700 --dry-run", "100 epochs"),
    ],
)
def test_settings_that_are_hardly_meant_get_a_warning(run, capsys, flags, warning):
    run.train(f"--execution eager {flags}")
    found = re.findall("Warning: (?!.*train.src)(.*)", capsys.readouterr().err)
    assert re.search(warning, found[0]) if warning else not found


def test_it_calls_each_metric_once_and_fails_with_the_error_of_the_optimized_one(run, capsys):
    calls = []
    metrics = [Metric("good", lambda *texts: calls.append(texts) or 1), Metric("bad", lambda *_: {}["reference"])]
    run.train("--dry-run --execution eager --decode-and-evaluate 3", metrics=metrics)
    assert [list(map(len, texts)) for texts in calls] == [[3, 3]] and "KeyError" in capsys.readouterr().err
    with pytest.raises(RunFailed, match="bad.*KeyError.*reference"):
        run.train("--dry-run --execution eager --decode-and-evaluate 3 --optimized-metric bad", metrics=metrics)


@pytest.mark.parametrize("flags", ["", "--dry-run"])
def test_an_output_below_a_file_is_refused(run, flags):
    with pytest.raises(UserError, match=r"Cannot write .*val\.src is not a folder"):
        run.train(f"{flags} -o {run.corpus}/val.src/model")


@pytest.mark.parametrize(
    ("flags", "interval"),
    [("-b 2", 26), ("-b 8", 14), ("-b 2 --max-num-epochs 200", 104), ("-b 2 --max-updates 1000000", 4000)],
)
def test_without_an_interval_checkpoints_come_after_whole_epochs(run, capsys, flags, interval):
    words = run.words(f"--dry-run --execution eager {flags}")
    del words[(place := words.index("--checkpoint-interval")) : place + 2]
    train(words)
    assert f"every {interval:,} updates" in capsys.readouterr().out


@pytest.mark.parametrize(("first", "kept"), [("", [2, 3]), ("--keep-last-params -1", [1, 2, 3])])
def test_a_checkpoint_each_epoch_does_not_fill_the_disk_of_a_run_of_unknown_length(run, monkeypatch, first, kept):
    monkeypatch.setattr("sockeye_like.training.fitting._MOST_CHECKPOINTS", 2)
    words = run.words("-b 2 --execution eager --max-samples")
    del words[(place := words.index("--checkpoint-interval")) : place + 2]
    train([*words, "50", *first.split()])
    train([*words, "150"])
    assert [number for number in (1, 2, 3) if (run.folder / f"params.{number:05d}").exists()] == kept
