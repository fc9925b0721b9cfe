import pytest

from test.helpers.speech import SpeechRun, write_corpus


@pytest.fixture
def run(tmp_path):
    return SpeechRun(write_corpus(tmp_path / "corpus", 24), tmp_path / "model")
