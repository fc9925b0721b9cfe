"""Random weights make nonsense of any text, and still the spans and the terms must be there."""

import json
import re

import pytest

from sockeye_like import UserError, load
from test.helpers.hf_text import ENGLISH_TO_GERMAN, pairs

FAMILIES = ["marian", "nllb", "t5", "qwen2", "gpt2"]


@pytest.mark.parametrize("engine", ["torch", "ctranslate2"])
@pytest.mark.parametrize("name", FAMILIES)
def test_spans_come_through(name, engine, published):
    model = load(published(name), source_lang="en", target_lang="de", engine=engine)
    (output,) = model.translate(["<p>A <b>red <i>dog</i></b> has {n}. The 😀 man has %s.</p>"], max_output_length=8)
    assert re.findall(r"</?[pbi]>", output) == ["<p>", "<b>", "<i>", "</i>", "</b>", "</p>"]
    assert [output.count(span) for span in ("{n}", "😀", "%s")] == [1, 1, 1]


@pytest.mark.parametrize("name", FAMILIES)
def test_terms_are_enforced(name, published):
    model = load(published(name), source_lang="en", target_lang="de")
    (output,) = model.translate(["A dog."], glossary={"dog": "roter Hund"}, constraints=[["Жук"]], max_output_length=24)
    assert re.search(r"\b[rR]oter Hund\b", output) and re.search(r"\bЖук\b", output), output


def test_tuning_on_a_cleaned_corpus_file_with_held_out_pairs(published, text_file, command, tmp_path):
    rows = [*pairs(40, 0), ("A dog.", "Ein Hund ж.")]
    corpus = text_file("de\ten\n" + "".join(f"{target}\t{source}\n" for source, target in rows), "pairs.tsv")
    flags = f"--corpus {corpus} --clean --validation-size 3 --text-augmentation 0.5 --max-updates 1 {ENGLISH_TO_GERMAN}"
    result = command(f"train --finetune {published('t5')} {flags} -o {tmp_path / 'model'}")
    assert result.status == 0 and re.search("line 42.*'ж'", result.err), result.err


def test_a_phrase_without_tokens_is_refused(published):
    with pytest.raises(UserError, match="has no tokens"):
        load(published("marian")).translate(["A dog."], constraints=[["\u200b"]], max_output_length=4)


def test_a_line_break_in_a_span_does_not_shift_the_output(published, command, text_file):
    path = text_file(json.dumps({"text": "A <a\nid=1>dog</a> runs."}))
    assert len(command(f"translate -m {published('marian')} -i {path} --json-input --max-output-length 4").lines) == 1
