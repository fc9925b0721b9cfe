import re
import tempfile

import pytest

from sockeye_like import UserError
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
