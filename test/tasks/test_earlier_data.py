"""A launch that fails before its first checkpoint leaves encoded data, which the next takes only if it fits."""

import re
from unittest import mock

import pytest

from sockeye_like import RunFailed
from sockeye_like.data.audio.prepared import SpeechInfo
from test.helpers.runs import Run
from test.helpers.runs import write_corpus as write_text
from test.helpers.speech import EagerSpeechRun, write_corpus

pytestmark = pytest.mark.eager


def fail_after_preparing(run, flags):
    with mock.patch("sockeye_like.training.run.fitted", side_effect=RunFailed("No room.")), pytest.raises(RunFailed):
        run.train(flags)


def test_speech_that_was_prepared_for_a_parent_is_not_taken_without_it(tmp_path):
    run = EagerSpeechRun(write_corpus(tmp_path, 8), tmp_path / "model")
    other = tmp_path / "other.tsv"
    other.write_text((tmp_path / "train.tsv").read_text().replace("\n", " ABC\n").replace(" ABC", "", 1))
    (parent := run.beside("parent")).train(f"--manifest {other} --max-updates 1")
    flags, data = "--sample-rate 8000 --max-updates 1", run.folder / "training_state" / "data"
    fail_after_preparing(run, f"{flags} --finetune {parent.folder}")
    assert '"A"' in (data / "vocab.trg.0.json").read_text()

    fail_after_preparing(run, flags)
    assert '"A"' not in (data / "vocab.trg.0.json").read_text()
    assert SpeechInfo.read(data / "validation").unit_files == SpeechInfo.read(data).unit_files

    with mock.patch("sockeye_like.tasks.speech.data.prepare_speech") as preparing:
        run.train(flags)
    preparing.assert_not_called()


def test_a_factor_that_now_shares_the_embeddings_gets_the_words_vocabulary(tmp_path):
    run = Run(write_text(tmp_path), tmp_path / "model")
    for name in ("train", "val"):
        (tmp_path / f"{name}.factor").write_text(re.sub("[b-h]", "a", (tmp_path / f"{name}.src").read_text()))
    flags = f"--source-factors {tmp_path}/train.factor --validation-source-factors {tmp_path}/val.factor -sfc sum"
    fail_after_preparing(run, f"{flags} --max-updates 1")
    run.train(f"{flags} --max-updates 1 --source-factors-share-embedding true")
    assert (run.folder / "vocab.src.1.json").read_text() == (run.folder / "vocab.src.0.json").read_text()
