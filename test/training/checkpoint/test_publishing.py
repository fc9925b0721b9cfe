import csv

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sockeye_like.train import train
from sockeye_like.training.checkpoint.history import MonitoredMetric
from test.helpers.faults import after_update
from test.helpers.runs import SCRIPTED, assert_same_run, scripted

pytestmark = pytest.mark.eager

SOCKEYES_KEYS = """epoch learning-rate time-elapsed max-gpu-memory converged diverged perplexity-train perplexity-val
bleu-val chrf-val ter-val rouge1-val rouge2-val rougel-val length-ratio-mse-val avg-sec-per-sent-val
decode-walltime-val""".split()


@pytest.mark.draws
def test_the_model_folder(run, capsys):
    run.train("--max-updates 55 --checkpoint-interval 30 --decode-and-evaluate 4")
    expected = """.lock .owner args.yaml best.json checksums.sha256 config version vocab.src.0.json vocab.trg.0.json
    params.00000 params.00001 params.00002 params.best metrics metrics.csv training.png tensorboard log data.info
    decode.source.0 decode.target.0 decode.output.0.00001 decode.output.0.00002 training_state launches.jsonl"""
    assert sorted(path.name for path in run.folder.iterdir()) == sorted(expected.split())
    assert (run.folder / "training.png").read_bytes().startswith(b"\x89PNG")
    assert yaml.safe_load((run.folder / "config").read_text())["format"] == 3
    fields = (run.folder / "metrics").read_text().splitlines()[1].split("\t")
    assert [field.split("=")[0] for field in fields] == ["2", *sorted([*SOCKEYES_KEYS, "updates", "accuracy-val"])]
    table = list(csv.DictReader((run.folder / "metrics.csv").read_text().splitlines()))
    assert table[1] == {"checkpoint": "2", **dict(field.split("=") for field in fields[1:])}
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    for tag in ("train/loss", "train/learning-rate", "train/gradient-norm"):
        assert [event.step for event in events.Scalars(tag)] == [30, 50, 55]
    assert [event.value for event in events.Scalars("perplexity-val")] == pytest.approx(run.column("perplexity-val"))
    printed = capsys.readouterr()
    assert printed.out == "" and "Update 50, epoch 8: loss" in printed.err and "\r" not in printed.err
    assert "reference:" in run.log and "tok:none" in run.log


def test_args_yaml_repeats_the_run(run):
    run.train("--max-updates 6 --transformer-preprocess : --transformer-postprocess drn --overwrite-output")
    assert "overwrite" not in (run.folder / "args.yaml").read_text().replace(str(run.folder.parent), "")
    again = run.beside("again")
    train(["--config", run.folder / "args.yaml", "-o", again.folder])
    assert_same_run(run, again)


def test_tied_weights_are_stored_once(run):
    run.train("--max-updates 1")
    weights = run.weights()
    assert weights["output.weight"].data_ptr() == weights["source_embedding.weight"].data_ptr()


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("", [0, 1, 2, 3, 4, 5, 6]),
        ("--keep-last-params 2", [2, 5, 6]),
        ("--keep-last-params 1 --keep-initializations", [0, 2, 6]),
        ("--keep-last-params 1 --cache-last-best-params 3 --cache-metric scripted", [2, 3, 4, 6]),
    ],
)
def test_pruning(run, flags, kept):
    run.train(f"{SCRIPTED} --max-updates 6 {flags}", metrics=scripted(1, 9, 5, 6, 2, 3))
    assert run.checkpoints_kept() == kept and len(run.states()) == 2


def test_a_provisional_best_pushes_out_no_file_that_a_resume_needs(run):
    flags = f"{SCRIPTED} --checkpoint-interval 2 --keep-last-params 1"
    assert run.train(f"{flags} --max-updates 5", metrics=scripted(5, 1, 9)).best_checkpoint == 3
    assert run.checkpoints_kept() == [1, 3]
    assert run.train(f"{flags} --max-updates 6", metrics=scripted(1)).best_checkpoint == 1
    torch.testing.assert_close(run.weights("params.best"), run.weights("params.00001"))


def test_a_users_own_params_best_stays_until_there_is_a_new_best(run):
    best = run.folder / "params.best"
    run.train(f"{SCRIPTED} --max-updates 1", metrics=scripted(5))
    best.unlink()
    best.write_text("an average")
    run.train(f"{SCRIPTED} --max-updates 2", metrics=scripted(1))
    assert best.read_text() == "an average"
    run.train(f"{SCRIPTED} --max-updates 3", metrics=scripted(9))
    assert best.is_symlink()


@pytest.mark.parametrize(("strategy", "top"), [("best", [7, 8, 6]), ("last", [7, 6, 5]), ("lifespan", [2, 7, 8])])
def test_cache_strategies(strategy, top):
    rows = [{"ter-val": value} for value in (9, 5, None, 7, 6, 4, 2, 3)]
    assert MonitoredMetric("ter", higher_is_better=False).top(rows, 3, strategy) == top


def test_a_resume_hides_the_events_that_a_killed_run_logged_after_its_last_save(run):
    with after_update(8, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        run.train("--max-updates 9 --log-interval 1")
    run.train("--max-updates 6 --log-interval 1")
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
