"""Exports as models: what they hold, and giving them back."""

import json
import re
import shutil

import pytest
import torch

from sockeye_like import UserError, load
from test.helpers import FIXTURES, hf_text
from test.helpers.hf_text import ENGLISH_TO_GERMAN, FineTuningRun

SOCKEYES = FIXTURES / "sockeye_prepending_model"
LINES = ["a b c", "h g", "", "d d e f a"]
PAGE = ["<p>A <b>dog</b> has {n}. The man has %s.</p>"]


@pytest.fixture
def export(command, tmp_path):
    def write(model, flags="", name="exported"):
        result = command(f"export -m {model} -o {tmp_path / name} {flags}")
        assert result.status == 0, result.err
        return tmp_path / name

    return write


def test_a_native_export_has_only_what_decoding_needs_and_a_card(export, trained, command):
    folder = export(trained.folder, "--format native --dtype float16")
    names = {"README.md", "checksums.sha256", "config", "params.best", "sockeye-like", "version"}
    assert {path.name for path in folder.iterdir()} == names | {"vocab.src.0.json", "vocab.trg.0.json"}
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    stored = torch.load(folder / "params.best", weights_only=True)
    assert {tensor.dtype for tensor in stored.values()} == {torch.float16}
    assert load(folder).translate(LINES) == load(trained.folder).translate(LINES)
    card, best = (folder / "README.md").read_text(), trained.column("perplexity-val")
    for fact in (
        "Training data: 1,500 pairs",
        f"perplexity: {min(best):.2f}",
        "bleu: ",
        "--max-updates 500",
        "translate -m",
        "serve -m FOLDER --source-lang CODE --target-lang CODE",
    ):
        assert fact in card
    assert str(trained.corpus) not in card and "--label-smoothing" not in card
    first = export(trained.folder, "--format native -c 1", "first")
    assert load(first).score(LINES, LINES) == load(trained.folder, checkpoint=1).score(LINES, LINES)
    assert f"perplexity: {best[0]:.2f}" in (first / "README.md").read_text()
    assert load(export(folder, name="again")).translate(LINES) == load(folder).translate(LINES)
    assert "--dtype" in command(f"quantize -m {folder}").error
    assert "checkpoint" in command(f"translate -m {folder} -c 1").error


def test_a_model_of_sockeyes(export):
    folder = export(SOCKEYES, "--format native")
    assert load(folder).score(LINES, LINES) == load(SOCKEYES).score(LINES, LINES)
    assert "Training data: 1,500 pairs" in (folder / "README.md").read_text()


@pytest.mark.parametrize("kind", ["native", "ctranslate2", "ctranslate2 --dtype int8"])
def test_an_export_uses_its_shortlist(export, trained, command, text_file, kind):
    table = text_file("".join(f"{letter}\tA\t0\n" for letter in "abcdefgh"))
    assert command(f"lexicon create -m {trained.folder} -i {table} -k 1 -o {table}.lexicon").status == 0
    folder = export(trained.folder, f"--format {kind} --restrict-lexicon {table}.lexicon")
    for exported in (folder, export(folder, name="again")) if kind == "native" else (folder,):
        assert set(" ".join(load(exported).translate(LINES, prevent_unk=True)).split()) == {"A"}


def test_a_ctranslate2_export_is_taken_back(export, trained, command, text_file):
    folder, source = export(trained.folder), text_file("\n".join(LINES))
    expected = command(f"translate -m {trained.folder} -i {source}").lines
    assert command(f"translate -m {folder} -i {source}").lines == load(folder).translate(LINES) == expected
    assert load(folder).score(LINES[:1], expected[:1]) == pytest.approx(
        load(trained.folder).score(LINES[:1], expected[:1]), abs=0.05
    )
    for flags, message in (("--engine torch", "--engine torch"), (f"-m {folder}", "ensemble")):
        assert message in command(f"translate -m {folder} -i {source} {flags}").error
    assert str(folder) in command(f"export -m {folder} -o {folder}.again").error
    assert "CTranslate2" in command(f"train --finetune {folder} -o {folder}.tuned").error


@pytest.mark.parametrize(("family", "tuning"), [("t5", None), ("nllb", "--extend-vocab"), ("qwen2", "--lora-rank 2")])
def test_a_pretrained_model_keeps_its_languages_its_prompt_and_its_spans(export, tmp_path, family, tuning):
    model, flags = hf_text.build(hf_text.FAMILIES[family], tmp_path / family), ENGLISH_TO_GERMAN
    if tuning:
        run = FineTuningRun(hf_text.write_corpus(tmp_path), tmp_path / "model")
        run.train(f"--finetune {model} {flags} {tuning} --max-updates 3")
        model, flags = run.folder, ""
    original, search = load(model, source_lang="en", target_lang="de"), {"greedy": True, "max_output_length": 6}
    expected = original.translate(PAGE, **search)
    assert expected[0].startswith("<p>") and "{n}" in expected[0]
    for kind in ("ctranslate2", "transformers", *(["native"] if tuning else [])):
        folder = export(model, f"{flags} --format {kind}", kind)
        assert load(folder).translate(PAGE, **search) == expected, kind
        assert load(folder).score(["A dog."], ["Ein Hund."]) == pytest.approx(
            original.score(["A dog."], ["Ein Hund."]), abs=2e-3
        )
        assert str(tmp_path) not in (folder / "README.md").read_text()


def test_a_wrong_kind_of_folder_is_told_apart_from_a_damaged_one(export, trained, command, tmp_path):
    def refusal(folder):
        with pytest.raises(UserError) as caught:
            load(folder)
        return str(caught.value)

    def spoiled(folder, name, content=None):
        copy = shutil.copytree(folder, tmp_path / f"copy{len(list(tmp_path.iterdir()))}")
        (copy / name).write_bytes(content) if content else (copy / name).unlink()
        return copy

    fast, record = export(trained.folder), "sockeye-like/export.json"
    weights = (fast / "model.bin").read_bytes()
    assert "model.bin is damaged" in refusal(spoiled(fast, "model.bin", weights[:999] + b"?" + weights[1000:]))
    assert "model.bin is missing" in refusal(spoiled(fast, "model.bin"))
    assert "export.json is missing" in refusal(spoiled(fast, record))
    assert "export.json is damaged" in refusal(spoiled(fast, record, b"{"))
    assert "Upgrade" in refusal(spoiled(fast, record, json.dumps({"format": 2}).encode()))
    assert "config is missing" in refusal(spoiled(trained.folder, "config"))
    assert "its file 'config' is missing" in refusal(spoiled(SOCKEYES, "config"))
    assert "record" in refusal(spoiled(spoiled(fast, record), "checksums.sha256"))
    assert "prepared data" in refusal(trained.folder / "training_state" / "data")
    assert "training state" in refusal(trained.folder / "training_state")
    assert "in model" in refusal(trained.folder.parent)
    assert "a file" in refusal(trained.folder / "params.best")


def test_the_card_of_averaged_weights_does_not_claim_a_checkpoints_scores(export, trained, command, tmp_path):
    folder = shutil.copytree(trained.folder, tmp_path / "model", symlinks=True)
    (folder / "params.best").unlink()
    assert command(f"average {folder} -n 2 -o {folder}/params.best").status == 0
    assert re.search(r"\baverage\b.*last checkpoint", (export(folder, "--format native") / "README.md").read_text())
