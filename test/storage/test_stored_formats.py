"""What each release has stored must open in this one. The fixtures are never made again."""

import contextlib
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from sockeye_like import UserError, load, translate
from sockeye_like.train import train
from sockeye_like.training.checkpoint.folder import WeightRecord
from test.helpers import FIXTURES, ROOT
from test.helpers.commands import as_launched
from test.helpers.processes import succeed
from test.helpers.runs import Run, replace_preset
from test.helpers.stored_formats import RESUMED, RUNS, results_of, train_in, wrap_feed_forward
from test.helpers.training import resumed_at

FORMATS = sorted((FIXTURES).glob("format_*"))


@pytest.fixture
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def each_of(names):
    """In every format that has it."""
    cases = [pytest.param(path, name, id=f"{path.name}-{name}") for path in FORMATS for name in names]
    present = [case for case in cases if case.values[0].joinpath(case.values[1]).exists()]
    return pytest.mark.parametrize(("folder", "name"), present, indirect=["folder"])


def expected(folder, name):
    return json.loads((folder / "expected.json").read_text())[name]


@each_of(RUNS)
def test_a_model_decodes_as_it_did(folder, name):
    text, score = expected(folder, name)["results"]
    assert results_of(folder, name) == [text, pytest.approx(score, abs=1e-3)]


@each_of(RESUMED)
def test_a_run_resumes_to_the_end_of_an_unbroken_one(folder, name):
    state = train_in(folder, name, f"--max-updates {RESUMED[name]}")
    assert "Resuming the run" in (folder / name / "log").read_text()
    # Muon computes in bfloat16 on processors that have it.
    tolerance = 0.01 if name == "small" else 1e-3
    assert state.best_metric == pytest.approx(expected(folder, name)["later perplexity"], rel=tolerance)
    assert state.best_metric < 0.99 * expected(folder, name)["perplexity"]


@each_of(["ctc-crf"])
def test_a_newer_format_is_refused(folder, name):
    def refused(use):
        with pytest.raises(UserError, match="format 99"):
            use()

    (state,) = (folder / "translation" / "training_state").glob("state.*")
    torch.save(torch.load(state, weights_only=True) | {"format": 99}, state)
    refused(lambda: train_in(folder, "translation"))
    info = folder / "prepared_speech" / "data.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"format": 99}))
    refused(lambda: train_in(folder, name))
    config = folder / "translation" / "config"
    config.write_text(config.read_text().replace("format: ", "format: 99 # ", 1))
    config.with_name("checksums.sha256").unlink(missing_ok=True)
    refused(lambda: load(folder / "translation"))


@pytest.mark.parametrize("preset_has_changed", [False, True])
def test_a_released_run_with_a_preset_resumes_by_the_same_command(tmp_path, monkeypatch, preset_has_changed):
    expected = copy_of("preset_run", tmp_path, monkeypatch)
    if preset_has_changed:
        # One value is another, one is new, and the optimizer's betas and the clipping are gone.
        content = "subword: bpe\ntransformer_attention_heads: 2\ninitial_learning_rate: 0.5\nlabel_smoothing: 0.3\n"
        replace_preset(monkeypatch, tmp_path, "translation/small", content)
    train(shlex.split(expected["command"]))
    run = Run(Path(), Path("model"))
    assert resumed_at(run)[-1] == 20
    assert run.column("learning-rate") == [pytest.approx(expected["learning rate"])]
    assert run.column("perplexity-val") == [pytest.approx(expected["perplexity"], rel=1e-4)]
    assert bool(re.search("--initial-learning-rate .*0.08", run.log)) == preset_has_changed


def test_the_records_of_a_killed_launch_are_taken_over(tmp_path, monkeypatch):
    expected = copy_of("preset_run", tmp_path, monkeypatch)
    shutil.copytree(FIXTURES / "run_record", "model", dirs_exist_ok=True)
    (record := WeightRecord(Path("model"))).load(assumed=[])
    assert not record.is_foreign("params.00000")
    train(shlex.split(expected["command"]))
    launches = map(json.loads, Path("model/launches.jsonl").read_text().splitlines())
    assert [(launch["status"], launch["updates"]) for launch in launches] == [("killed", 20), ("finished", 20)]


def copy_of(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def test_a_sharded_state_resumes_in_one_process(tmp_path, monkeypatch):
    expected, run = copy_of("sharded_run", tmp_path, monkeypatch), Run(Path(), Path("model"))
    train(shlex.split(expected["command"]))
    assert resumed_at(run)[-1] == 7
    assert run.column("perplexity-val") == pytest.approx(expected["perplexities"], rel=1e-4)


def test_a_modified_model_opens_and_resumes_only_with_its_function(tmp_path, monkeypatch):
    expected = copy_of("modified_run", tmp_path, monkeypatch)
    with pytest.raises(UserError, match="wrap_feed_forward"):
        load("model")
    assert load("model", modify_model=wrap_feed_forward).score(["B C A"]) == pytest.approx(expected["score"], abs=1e-3)
    state = train(shlex.split(expected["command"]), modify_model=wrap_feed_forward)
    assert (state.new_updates, state.best_metric) == (5, pytest.approx(expected["perplexity"], rel=1e-3))


def go_on_in(folder, words):
    os.chdir(folder)
    as_launched(translate.main, words)


@pytest.mark.parametrize("progress", ["exports", "progress_2"])
def test_exports_score_as_they_did_and_a_stopped_translation_goes_on(tmp_path, monkeypatch, progress):
    expected = copy_of("exports", tmp_path, monkeypatch)
    shutil.copy(FIXTURES / progress / "output.progress", ".")
    for name in ("native", "ctranslate2"):
        assert load(name).score(["a b c"], ["B C A"]) == pytest.approx([expected[name]], abs=1e-3)
    # A job knows its files by their times, which git does not keep.
    for name in ("input", "native/params.best"):
        os.utime(name, (0, 0))
    with contextlib.chdir(ROOT):
        assert re.search(r"after line 2\b", succeed(2, go_on_in, tmp_path / "stored", expected["job"]).consoles[0])
    # The stored lines come from a search without second tries, which could write the unknown token.
    lines = Path("input").read_text().splitlines()
    found = load("native").nbest(lines[:2], 1, prevent_unk=False, retry=False) + load("native").nbest(lines[2:], 1)
    scores = [best.score for (best,) in found]
    assert list(map(float, Path("output").read_text().split())) == pytest.approx(scores, abs=1e-3)
