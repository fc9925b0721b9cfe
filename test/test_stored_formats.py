"""What each release has stored must open in this one. The fixtures are never made again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from sockeye_like import UserError, load
from test.stored_formats import RESUMED, RUNS, results_of, train_in


@pytest.fixture(params=sorted((Path(__file__).parent / "fixtures").glob("format_*")), ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def expected(folder, name):
    return json.loads((folder / "expected.json").read_text())[name]


@pytest.mark.parametrize("name", RUNS)
def test_a_model_decodes_as_it_did(folder, name):
    text, score = expected(folder, name)["results"]
    assert results_of(folder, name) == [text, pytest.approx(score, abs=1e-3)]


@pytest.mark.parametrize("name", RESUMED)
def test_a_run_on_prepared_data_resumes_to_the_end_of_an_unbroken_one(folder, name):
    state = train_in(folder, name, f"--max-updates {RESUMED[name]}")
    assert "Resuming the run" in (folder / name / "log").read_text()
    assert state.best_metric == pytest.approx(expected(folder, name)["later perplexity"], rel=1e-3)
    assert state.best_metric < 0.99 * expected(folder, name)["perplexity"]


def test_a_newer_format_is_refused(folder):
    def refused(use):
        with pytest.raises(UserError, match="has format 99, but this release reads up to .* Upgrade"):
            use()

    config = folder / "lm" / "config"
    config.write_text(config.read_text().replace("format: ", "format: 99 # ", 1))
    refused(lambda: load(folder / "lm"))
    (state,) = (folder / "translation" / "training_state").glob("state.*")
    torch.save(torch.load(state, weights_only=True) | {"format": 99}, state)
    refused(lambda: train_in(folder, "translation"))
    description = folder / "prepared_speech" / "data.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"format": 99}))
    refused(lambda: train_in(folder, "ctc-crf"))
