import functools

import pytest

from test.helpers import hf_text
from test.helpers.hf_text import FineTuningRun


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """From a family's name to its folder, which tests must leave alone."""
    return functools.cache(lambda name: hf_text.build(hf_text.FAMILIES[name], tmp_path_factory.mktemp(name) / name))


@pytest.fixture(scope="session")
def sentences(tmp_path_factory):
    return hf_text.write_corpus(tmp_path_factory.mktemp("sentences"))


@pytest.fixture
def run(sentences, tmp_path):
    return FineTuningRun(sentences, tmp_path / "model")
