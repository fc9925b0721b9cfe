import json
import random
import re
import shutil

import pytest

from sockeye_like import load
from sockeye_like.core.errors import UserError
from sockeye_like.data.text.augmentation import Augmenter
from sockeye_like.tokenizers.splitters import Subwords
from sockeye_like.train import train
from test.helpers import runs

SUBJECTS = [
    ("The young woman", "Die junge Frau"),
    ("An old man", "Ein alter Mann"),
    ("Our teacher", "Unser Lehrer"),
    ("The little girl", "Das kleine Mädchen"),
]
VERBS = [
    ("is reading a book", "liest ein Buch"),
    ("waits for the train", "wartet auf den Zug"),
    ("is eating an apple", "isst einen Apfel"),
    ("plays with the dog", "spielt mit dem Hund"),
]
PLACES = [
    ("in the garden.", "im Garten."),
    ("behind the house.", "hinter dem Haus."),
    ("near the window.", "neben dem Fenster."),
    ("every morning.", "jeden Morgen."),
]
GOOD = [
    tuple(map(" ".join, zip(subject, verb, place, strict=True)))
    for subject in SUBJECTS
    for verb in VERBS
    for place in PLACES
]
VALIDATION = [("A boy is swimming in the lake.", "Ein Junge schwimmt im See."), ("It rains.", "Es regnet.")]
BAD = {
    "duplicate": (GOOD[0][0].replace(" ", "  "), GOOD[0][1]),
    "copy": ("The weather is very nice today.", "the weather is very nice today."),
    "length ratio": ("The children are singing a very long song about the sea and the mountains all day.", "Ja."),
    "wrong language": ("The boy is sleeping in his small room.", "Le garçon dort dans sa petite chambre à coucher."),
    "in validation": (VALIDATION[0][0].upper(), "Ein Knabe schwimmt in dem See."),
    "unknown character": ("The cat sleeps behind the door.", "Die Katze schl\ufffdft hinter der Tür."),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that every check meets their edges."""
    monkeypatch.setattr("sockeye_like.data.disk_array.BLOCK_ROWS", 16)


@pytest.fixture
def corpus_file(text_file):
    return lambda pairs, name="train.tsv": text_file("".join(f"{source}\t{target}\n" for source, target in pairs), name)


@pytest.fixture
def flags(corpus_file):
    return f"--corpus {corpus_file([*GOOD, *BAD.values()])} --validation-corpus {corpus_file(VALIDATION, 'val.tsv')}"


def trained(run, flags):
    train([*f"{runs.TINY} --execution eager --max-updates 2 {flags}".split(), "-o", str(run.folder)])
    return run


def lines_of(path):
    return path.read_text().splitlines()


def test_a_name_may_be_copied_and_a_second_translation_is_noted(corpus_file, command, tmp_path):
    pairs = [
        *GOOD,
        ("Hindi", "Hindi"),
        ("``for x in y``", "``for x in y``"),
        (GOOD[0][0], GOOD[0][1].replace("Die", "Eine")),
    ]
    result = command(f"prepare_data --corpus {corpus_file(pairs)} --clean -o {tmp_path}/data")
    assert (
        f"{len(pairs)} pairs kept" in result.err
        and f"1 with another translation of an earlier source (line {len(pairs)})" in result.err
    )


def test_terms_for_tokenized_text_are_left_out_with_a_warning(run):
    run.train("--max-updates 1 --term-augmentation 0.5")
    assert "--term-augmentation: no effect" in run.log and "variants" not in run.log


def test_each_fault_is_counted_and_named_and_nothing_is_dropped(flags, command, tmp_path):
    pytest.importorskip("py3langid")
    for line in (f"train {flags} {runs.TINY} --dry-run", f"prepare_data {flags}"):
        result = command(f"{line} -o {tmp_path / 'out'}")
        log = result.out + result.err
        assert re.findall(r"^  1 .*\(line (\d+)\)", log, re.MULTILINE) == list(map(str, range(65, 71))), log
        assert "70 pairs kept" in log and re.search("Warning.*--clean", log) and re.search("Warning.* 1 of .* 2 ", log)


def test_cleaning_gives_the_model_of_the_clean_text_and_lists_the_rest(run, flags, corpus_file):
    pytest.importorskip("py3langid")
    trained(run, f"{flags} --clean --subword unigram")
    dropped = map(json.loads, lines_of(run.folder / "training_state" / "data" / "dropped.jsonl"))
    expected = [(line, [reason], *pair) for line, (reason, pair) in enumerate(BAD.items(), 65)]
    assert [(entry["line"], entry["reasons"], entry["source"], entry["target"]) for entry in dropped] == expected
    corpus_file(GOOD)
    runs.assert_same_run(run, trained(run.beside("clean"), f"{flags} --subword unigram"))


def test_a_cleaned_run_does_not_resume_on_another_selection(run, flags, monkeypatch):
    pytest.importorskip("py3langid")
    trained(run, f"{flags} --clean")
    monkeypatch.setattr("sockeye_like.data.text.preparing.can_identify_languages", lambda: False)
    with pytest.raises(UserError, match="--clean"):
        trained(run, f"{flags} --clean --max-updates 3")


def test_swapped_languages_are_told_and_not_cleaned_away(run, flags):
    pytest.importorskip("py3langid")
    trained(run, f"{flags} --clean --source-lang de --target-lang en")
    assert re.search("WARNING.* en.*--source-lang.* de", run.log) and "wrong language" not in run.log


def test_characters_that_the_parent_model_lacks(run, flags, corpus_file):
    parent = trained(run.beside("parent"), f"{flags} --subword unigram")
    corpus_file([*GOOD, ("The dog.", "Der Hund ж.")])
    assert re.search("line 65.*'ж'", trained(run, f"{flags} --finetune {parent.folder} --extend-vocab false").log)
    tuned = trained(run.beside("tuned"), f"{flags} --finetune {parent.folder} --lora-rank 2")
    assert "no faults" in tuned.log and load(tuned.folder)._inference._translator.alphabet.reads("ж")


def test_cleaning_keeps_a_character_that_the_parent_has_only_within_longer_subwords(run, flags, corpus_file):
    corpus_file([(source, f"{target} xylo") for source, target in GOOD])
    parent = trained(run.beside("parent"), f"{flags} --subword bpe")
    assert "x" not in json.loads((parent.folder / "vocab.trg.0.json").read_text())
    corpus_file([*GOOD, ("The dog.", "Der Hund x.")])
    assert "Training data: 65 pairs kept" in trained(run, f"{flags} --finetune {parent.folder} --clean").log


def test_held_out_pairs_leave_the_training_data_whatever_its_order(run, corpus_file, command, tmp_path):
    pairs, held = GOOD + [(source, "Anders, aber ungefähr so lang wie die anderen.") for source, _ in GOOD], []
    for other in (run, run.beside("shuffled")):
        trained(other, f"--corpus {corpus_file(pairs)} --validation-size 5")
        held.append(lines_of(other.folder / "training_state" / "data" / "held_out.source"))
        assert "Training data: 118 pairs kept" in other.log and "Validation data: 5 pairs kept" in other.log
        random.Random(0).shuffle(pairs)
    assert held[0] == held[1] and len(set(held[0])) == 5
    flags = f"--corpus {corpus_file(GOOD)} --validation-size"
    assert command(f"prepare_data {flags} 5 --shared-vocab -o {tmp_path / 'data'}").status == 0
    runs.assert_same_run(
        trained(run.beside("text"), f"{flags} 5"), trained(run.beside("prepared"), f"-d {tmp_path / 'data'}")
    )
    with pytest.raises(UserError, match="--validation-size 33 .* 64 "):
        trained(run.beside("small"), f"{flags} 33")


@pytest.mark.parametrize("kind", ["lm", "tags", "factors"])
def test_holding_out_from_other_kinds_of_text(kind, run, text_file):
    source, target = run.corpus / "train.src", run.corpus / "train.trg"
    tagged = text_file("".join(f"<x> {line}\n" for line in lines_of(source)))
    flags = {
        "lm": "--task lm",
        "tags": f"-s {tagged} --language-tag source",
        "factors": f"-s {source} -sf {source} -tf {target}",
    }
    assert "Validation data: 4 " in trained(run, f"{flags[kind]} -t {target} --validation-size 4 --clean").log


def test_variants_copy_the_same_span_to_the_place_of_its_translation():
    rows = [(f"a b c d e f g h i j k l word{number % 9} end", f"Wort{number % 9} A B Ende") for number in range(900)]
    variants = list(Augmenter(rows, False, 1).variants(rows, 0.5))
    assert variants == list(Augmenter(rows, False, 1).variants(rows, 0.5)) and 400 < len(variants) < 500
    copying = [
        (source.split(), target.split())
        for source, target in variants
        if "word" not in source.lower() and "Wort" not in target
    ]
    assert len(copying) > 50 and all(source[12] == target[0] for source, target in copying)
    assert any(source.isupper() and target.isupper() for source, target in variants)


def test_a_run_with_variants_and_bytes_resumes_exactly_even_without_its_encoded_data(run, flags):
    flags += " --subword unigram --byte-fallback --text-augmentation 0.5"
    broken = trained(run.beside("broken"), flags)
    shutil.rmtree(broken.folder / "training_state" / "data")
    runs.assert_same_run(trained(run, f"{flags} --max-updates 5"), trained(broken, f"{flags} --max-updates 5"))
    vocabulary, subwords = (
        json.loads((run.folder / "vocab.trg.0.json").read_text()),
        Subwords.read(run.folder / "subword.model"),
    )
    assert "--text-augmentation" in run.log and vocabulary.keys() >= set(subwords.split("QЖ 東京 😀"))


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_extending_subwords_learns_pieces_of_the_new_script(kind, run, flags, corpus_file):
    parent, chance = (
        trained(run.beside("parent"), f"{flags} --subword {kind} --subword-vocab-size 150"),
        random.Random(0),
    )
    syllables = [consonant + vowel for consonant in "бвгджклм" for vowel in "аоуи"]
    russian = [" ".join("".join(chance.choices(syllables, k=3)) for _ in range(5)) for _ in range(len(GOOD) + 1)]
    corpus_file([(source, target) for (source, _), target in zip(GOOD, russian, strict=False)])
    trained(run, f"{flags} --finetune {parent.folder} --extend-vocab --subword-sampling 0.1")
    old, new = (Subwords.read(model.folder / "subword.model") for model in (parent, run))
    vocabulary = json.loads((run.folder / "vocab.trg.0.json").read_text())
    assert all(old.split(line) == new.split(line) for pair in GOOD for line in pair)
    assert vocabulary.keys() >= set(new.split(russian[-1])) and len(new.split(russian[-1])) < 0.8 * len(russian[-1])
    assert len(vocabulary) < 270 and len(load(run.folder).translate(["The dog."])) == 1


@pytest.mark.parametrize("word", ["lange Wörter ", "没有空格"])
def test_subwords_are_learned_from_very_long_lines(word):
    assert not Subwords.learn([word * 2000], "unigram", 100).lacks(word)
