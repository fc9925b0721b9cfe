"""Pretrained models. transformers waits for the device as it makes its masks, so their waits are not pinned."""

import pytest

from sockeye_like import load
from test.pretrained import tiny, tiny_speech
from test.pretrained.conftest import ENGLISH_TO_GERMAN, Tuning
from test.second_device.cases_text import assert_decodes_as_the_cpu_does
from test.second_device.watching import BFLOAT16, O2


@pytest.mark.parametrize(
    ("name", "more"),
    [("nllb", f"{BFLOAT16} {O2}"), ("t5", "--lora-rank 2"), ("qwen2", "--lora-rank 2 --lora-base-dtype bfloat16")],
)
def test_it_trains_resumes_and_decodes(name, more, tmp_path):
    run, parent = Tuning(tiny.write_corpus(tmp_path), tmp_path / "model"), tmp_path / "parent"
    tiny.build(tiny.FAMILIES[name], parent)
    for updates in (1, 2):
        run.train(f"--finetune {parent} {ENGLISH_TO_GERMAN} {more} --decode-and-evaluate 1 --max-updates {updates}")
    assert "Resuming the run" in run.log and "device cpu" not in run.log and None not in run.column("bleu-val")
    assert_decodes_as_the_cpu_does(run.folder, ["a dog.", "the red cat sits."], [{"beam_size": 2}])


@pytest.mark.parametrize(("name", "more"), [("whisper", f"{BFLOAT16} {O2}"), ("xls-r", f"--lora-rank 2 {BFLOAT16}")])
def test_a_speech_model_trains_resumes_and_transcribes(name, more, tmp_path):
    run = tiny_speech.SpeechTuning(tiny_speech.write_corpus(tmp_path, 4), tmp_path / "model")
    parent = tiny_speech.build(name, tmp_path / "parent")
    for updates in (1, 2):
        run.train(f"--finetune {parent} {more} --decode-and-evaluate 1 --max-updates {updates}")
    assert "Resuming the run" in run.log and "device cpu" not in run.log and None not in run.column("wer-val")
    ours, theirs = (
        load(run.folder, use_cpu=use_cpu).transcribe([tmp_path / "val" / "0.wav"], beam_size=2)
        for use_cpu in (False, True)
    )
    assert ours == theirs
