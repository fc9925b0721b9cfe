import pytest

from test.helpers.speech import EagerSpeechRun, SpeechRun, write_corpus


@pytest.fixture
def run(tmp_path, request):
    kind = EagerSpeechRun if request.node.get_closest_marker("eager") else SpeechRun
    return kind(write_corpus(tmp_path / "corpus", 24), tmp_path / "model")
