"""Pretrained models. transformers waits for the device as it makes its masks, so their waits are not pinned."""

import itertools

import pytest
import torch

from sockeye_like import load
from sockeye_like.families.hf_text.model import HfTextModel
from test.helpers import hf_speech, hf_text
from test.helpers.hf_text import ENGLISH_TO_GERMAN, FineTuningRun
from test.second_device.backend import DEVICE, module
from test.second_device.cases_text import assert_decodes_as_the_cpu_does
from test.second_device.watching import BFLOAT16, O2


@pytest.mark.parametrize(
    ("name", "more"),
    [("nllb", f"{BFLOAT16} {O2}"), ("t5", "--lora-rank 2"), ("qwen2", "--lora-rank 2 --lora-base-dtype bfloat16")],
)
def test_it_trains_resumes_and_decodes(name, more, tmp_path):
    run, parent = FineTuningRun(hf_text.write_corpus(tmp_path), tmp_path / "model"), tmp_path / "parent"
    hf_text.build(hf_text.FAMILIES[name], parent)
    for updates in (1, 2):
        run.train(f"--finetune {parent} {ENGLISH_TO_GERMAN} {more} --decode-and-evaluate 1 --max-updates {updates}")
    assert "Resuming the run" in run.log and "device cpu" not in run.log and None not in run.column("bleu-val")
    assert_decodes_as_the_cpu_does(run.folder, ["a dog.", "the red cat sits."], [{"beam_size": 2}])


@pytest.mark.parametrize(("name", "more"), [("whisper", f"{BFLOAT16} {O2}"), ("xls-r", f"--lora-rank 2 {BFLOAT16}")])
def test_a_speech_model_trains_resumes_and_transcribes(name, more, tmp_path):
    run = hf_speech.SpeechTuning(hf_speech.write_corpus(tmp_path, 4), tmp_path / "model")
    parent = hf_speech.build(name, tmp_path / "parent")
    for updates in (1, 2):
        run.train(f"--finetune {parent} {more} --decode-and-evaluate 1 --max-updates {updates}")
    assert "Resuming the run" in run.log and "device cpu" not in run.log and None not in run.column("wer-val")
    ours, theirs = (
        load(run.folder, use_cpu=use_cpu).transcribe([tmp_path / "val" / "0.wav"], beam_size=2)
        for use_cpu in (False, True)
    )
    assert ours == theirs


@pytest.mark.parametrize(("name", "expected"), [("t5", "float32"), ("marian", "float16")])
def test_without_bfloat16_a_model_gets_a_type_that_holds_its_activations(name, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "has_bfloat16", False)
    run, parent = FineTuningRun(hf_text.write_corpus(tmp_path), tmp_path / "model"), tmp_path / "parent"
    hf_text.build(hf_text.FAMILIES[name], parent)
    run.train(f"--finetune {parent} {ENGLISH_TO_GERMAN} --amp {O2} --max-updates 1")
    assert f"Precision: {expected}" in run.log


@pytest.mark.parametrize("name", ["qwen2", "mistral"])
def test_one_key_value_head_with_rows_of_every_width_around_33(name, tmp_path):
    """Qwen's prompts get a mask from their padding, and all of Mistral's rows from its sliding window."""
    network = hf_text.Oracle(hf_text.build(hf_text.FAMILIES[name], tmp_path), hf_text.FAMILIES[name]).network
    model, results = HfTextModel(network), {}
    for device, width in itertools.product(("cpu", DEVICE), (32, 33, 34)):
        ids = torch.randint(3, 50, (2, width), generator=torch.Generator().manual_seed(width)).to(device)
        prompts = torch.stack((ids[0], ids[1].where(torch.arange(width, device=device) > 4, -1)))[:, :-1, None]
        with torch.no_grad():
            decoding = model.to(device).cached_decoder()(prompts)
            outputs = decoding.step(ids[:, -1]), decoding.step(ids[:, 0]), model(prompts, ids[:, :, None])[0]
        results.setdefault(width, []).append([output.cpu() for output in outputs])
    for on_cpu, on_device in results.values():
        torch.testing.assert_close(on_device, on_cpu, rtol=1e-4, atol=1e-4)
