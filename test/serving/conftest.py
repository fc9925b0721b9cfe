"""The models of these tests, and one server that they share."""

import shutil

import pytest

from test.helpers import runs
from test.helpers.http_server import serving
from test.helpers.raw_text import PAIRS, run_on


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    run = run_on(tmp_path_factory.mktemp("raw"), PAIRS)
    run.train(
        f"{runs.LEARNING} --max-updates 300 --subword bpe --subword-vocab-size 150 --source-lang en --target-lang de"
    )
    return run.folder


@pytest.fixture(scope="session")
def speech_model(tmp_path_factory, learned):
    run, folder = learned("ctc"), tmp_path_factory.mktemp("served")
    shutil.copytree(run.corpus / "val", folder / "val")
    return shutil.copytree(run.folder, folder / "tones", symlinks=True)


@pytest.fixture(scope="session")
def server(text_model, speech_model):
    limits = "--max-characters 2000 --max-upload-mb 1 --max-audio-seconds 30"
    with serving(f"-m {text_model} {speech_model} {limits}") as served:
        yield served
