"""Stored LoRA runs on pretrained models must always open and resume. The fixtures are never made again."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from sockeye_like import load
from sockeye_like.train import train
from test.helpers import FIXTURES
from test.helpers.runs import Run
from test.helpers.training import resumed_at

FIXTURE = FIXTURES / "pretrained_run"


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def test_it_decodes_as_it_did(expected):
    ((best,),) = load("model").nbest(["a dog."], 1, max_output_length=6, retry=False)
    assert [best.text, best.score] == [expected["text"], pytest.approx(expected["score"], abs=1e-3)]


def test_it_resumes_without_the_model_that_it_began_from(expected):
    assert train(shlex.split(expected["command"])).best_metric == pytest.approx(expected["perplexity"], rel=1e-3)
    assert resumed_at(Run(Path(), Path("model")))[-1] == 3


@pytest.mark.parametrize("name", ["whisper", "wav2vec2"])
def test_a_speech_model_transcribes_as_it_did_and_resumes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE.with_name("pretrained_speech_runs"), tmp_path / "stored"))
    stored = json.loads(Path("expected.json").read_text())[name]
    (found,) = load(name).transcriptions(["one.flac"], beam_size=1)
    assert [found.text, found.score] == [stored["text"], pytest.approx(stored["score"], rel=1e-3)]
    assert train(shlex.split(stored["command"])).best_metric == pytest.approx(stored["perplexity"], rel=1e-3)
    assert resumed_at(Run(Path(), Path(name)))[-1] == 2


@pytest.mark.parametrize("name", ["tuned-transformers", "published-ctranslate2"])
def test_an_export_scores_as_it_did(name):
    folder = FIXTURE.with_name("pretrained_exports")
    expected = json.loads((folder / "expected.json").read_text())[name]
    assert load(folder / name).score(["a dog."], ["ein Hund."]) == pytest.approx([expected], abs=1e-3)


def test_a_run_with_fields_preferences_and_four_bits_decodes_and_resumes_and_its_adapter_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE.with_name("recipe_run"), tmp_path / "stored"))
    stored = json.loads(Path("expected.json").read_text())
    for name in ("model", "adapter"):
        costs = load(name).score(["a dog."], ["ein Hund ж."], fields={"style": "red"})
        assert costs == pytest.approx([stored[name]], abs=1e-3)
    assert train(shlex.split(stored["command"])).best_metric == pytest.approx(stored["perplexity"], rel=0.03)
    assert resumed_at(Run(Path(), Path("model")))[-1] == 2


def test_a_run_that_translates_speech_of_a_lent_language_decodes_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE.with_name("languages_run"), tmp_path / "stored"))
    stored = json.loads(Path("expected.json").read_text())
    for code, (text, score, language) in stored["results"].items():
        (found,) = load("model").transcriptions(["one.flac"], beam_size=1, source_lang=code)
        assert (found.text, found.score, found.language) == (text, pytest.approx(score, rel=1e-3), language)
    assert train(shlex.split(stored["command"])).best_metric == pytest.approx(stored["perplexity"], rel=1e-3)
    assert resumed_at(Run(Path(), Path("model")))[-1] == 2
