import functools

import pytest

from test import runs
from test.pretrained import tiny

FLAGS = (
    "--batch-type sentence --batch-size 8 --initial-learning-rate 0.01 --decode-and-evaluate 0 --checkpoint-interval 3"
)
ENGLISH_TO_GERMAN = "--source-lang en --target-lang de"


class Tuning(runs.Run):
    usual_flags = FLAGS


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """From a family's name to its folder, which tests must leave alone."""
    return functools.cache(lambda name: tiny.build(tiny.FAMILIES[name], tmp_path_factory.mktemp(name) / name))


@pytest.fixture(scope="session")
def sentences(tmp_path_factory):
    return tiny.write_corpus(tmp_path_factory.mktemp("sentences"))


@pytest.fixture
def run(sentences, tmp_path):
    return Tuning(sentences, tmp_path / "model")
