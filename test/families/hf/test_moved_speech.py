"""A speech run resumes after the model that it began from has moved."""

import pytest

from test.helpers import hf_speech, runs
from test.helpers.speech import SpeechRun, write_corpus


@pytest.mark.parametrize("kind", ["ours", "published", "tuned"])
def test_a_run_resumes_after_its_parent_has_moved(kind, tmp_path):
    parent = tmp_path / "parent"
    if kind == "ours":
        run = SpeechRun(write_corpus(tmp_path / "corpus", 8), tmp_path / "model")
        run.beside("parent").train("--max-updates 1 --execution eager")
    else:
        (tmp_path / "corpus").mkdir()
        run = hf_speech.SpeechTuning(hf_speech.write_corpus(tmp_path / "corpus"), tmp_path / "model")
        parent = hf_speech.build("wav2vec2", tmp_path / "published")
    if kind == "tuned":
        run.beside("parent").train(f"--finetune {parent} --max-updates 1")
        parent = tmp_path / "parent"
    flags, unbroken = "--lora-rank 2 --extend-vocab --execution eager --finetune", run.beside("unbroken")
    unbroken.train(f"{flags} {parent} --max-updates 3")
    run.train(f"{flags} {parent} --max-updates 1")
    moved = parent.rename(tmp_path / "moved")
    run.train(f"{flags} {parent} --max-updates 2")
    run.train(f"{flags} {moved} --max-updates 3")
    runs.assert_same_run(run, unbroken)
    assert (run.folder / "config").read_text() == (unbroken.folder / "config").read_text()
