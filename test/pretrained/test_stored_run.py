"""A stored LoRA run on a pretrained model must always open and resume. The fixture is never made again."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from sockeye_like import load
from sockeye_like.train import train

FIXTURE = Path(__file__).parent.parent / "fixtures" / "pretrained_run"


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def test_it_decodes_as_it_did(expected):
    ((best,),) = load("model").nbest(["a dog."], 1, max_output_length=6)
    assert [best.text, best.score] == [expected["text"], pytest.approx(expected["score"], abs=1e-3)]


def test_it_resumes_without_the_model_that_it_began_from(expected):
    assert train(shlex.split(expected["command"])).best_metric == pytest.approx(expected["perplexity"], rel=1e-3)
    assert "Resuming the run in model at update 3" in Path("model/log").read_text()
