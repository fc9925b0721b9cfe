"""Random weights make nonsense of any text, and still the spans and the terms must be there."""

import json
import re

import pytest
import transformers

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
    assert re.search(r"\b[rR]oter Hund", output) and re.search(r"\bЖук\b", output), output


def test_tuning_on_a_cleaned_corpus_file_with_held_out_pairs(published, text_file, command, tmp_path):
    rows = [*pairs(40, 0), ("A dog.", "Ein Hund ж.")]
    corpus = text_file("de\ten\n" + "".join(f"{target}\t{source}\n" for source, target in rows), "pairs.tsv")
    flags = f"--corpus {corpus} --clean --validation-size 3 --text-augmentation 0.5 --max-updates 1 {ENGLISH_TO_GERMAN}"
    result = command(f"train --finetune {published('t5')} {flags} -o {tmp_path / 'model'}")
    assert result.status == 0 and "no faults found" in result.err
    result = command(f"train --finetune {published('t5')} {flags} --extend-vocab false -o {tmp_path / 'other'}")
    assert result.status == 0 and re.search("line 42.*'ж'", result.err), result.err


@pytest.mark.parametrize(("name", "more"), [("marian", ""), ("nllb", "--lora-rank 2"), ("t5", ""), ("gpt2", "")])
def test_a_tuned_model_can_write_its_corpus(name, more, published, text_file, command, tmp_path):
    target = "Öl，œ 10³ … ½？"
    rows = [*pairs(8, 0), *[("A 10³ dog.", target)] * 12, ("A дом.", "Ein дом.")]
    corpus = text_file("en\tde\n" + "".join(f"{source}\t{target}\n" for source, target in rows), "pairs.tsv")
    flags = f"--corpus {corpus} --validation-corpus {corpus} --max-updates 2 --decode-and-evaluate 0 {more}"
    assert command(f"train --finetune {published(name)} {flags} {ENGLISH_TO_GERMAN} -o {tmp_path}/m").status == 0
    translator = load(tmp_path / "m")._inference._translator
    source, written = translator.tokenizers
    assert written.splitter.join(written.vocabulary.decode(written.encode(target)[0])) == target
    assert "10³" in source.splitter.join(source.vocabulary.decode(source.encode("A 10³ dog.")[0]))
    # A tokenizer of bytes gains nothing. The others have seen too little of this word to read it.
    assert (translator.alphabet.reads("10³"), translator.alphabet.reads("дом")) == (True, name == "gpt2")
    grown = len(written.vocabulary) - transformers.AutoConfig.from_pretrained(published(name)).vocab_size
    assert bool(grown) == (name != "gpt2")


@pytest.mark.parametrize("engine", ["torch", "ctranslate2"])
@pytest.mark.parametrize("name", ["marian", "t5"])
def test_what_a_model_cannot_read_is_copied_and_no_unknown_token_is_shown(name, engine, published):
    model = load(published(name), source_lang="en", target_lang="de", engine=engine)
    words = ["Łukasz", "¥500", "10³", "~5.5", "^_^"]
    for (best,) in model.nbest([f"A dog {' and '.join(words)} runs."], 1, max_output_length=8):
        assert all(word in best.text for word in words) and "<unk>" not in best.tokens, best


def test_a_phrase_without_tokens_is_refused(published):
    with pytest.raises(UserError, match="has no tokens"):
        load(published("marian")).translate(["A dog."], constraints=[["\u200b"]], max_output_length=4)


def test_a_line_break_in_a_span_does_not_shift_the_output(published, command, text_file):
    path = text_file(json.dumps({"text": "A <a\nid=1>dog</a> runs."}))
    assert len(command(f"translate -m {published('marian')} -i {path} --json-input --max-output-length 4").lines) == 1
