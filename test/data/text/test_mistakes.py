"""Mistakes in the data that a run must name, and text whose form it must tell."""

import random
import re

import numpy as np
import pytest

from sockeye_like import UserError, load
from sockeye_like.data.alignment import check_alignment, find_shifts
from sockeye_like.data.text.tokenization import Form, form_of
from test.helpers import raw_text
from test.helpers.runs import EagerRun

LANGUAGES = {
    "en": "the a of and in dog man house sees with on is".split(),
    "de": "der ein von und im Hund Mann Haus sieht mit auf ist".split(),
    "fr": "le un du et dans chien homme maison voit avec sur est".split(),
}


def sentences(language, count=300, seed=0):
    """The same in each language, word for word."""
    chance = random.Random(seed)
    return [" ".join(chance.choices(LANGUAGES[language], k=chance.randint(2, 20))) for _ in range(count)]


@pytest.fixture
def train_on(tmp_path, capsys):
    def train(flags="", **changed):
        texts = {"s": sentences("en"), "t": sentences("de"), "vs": sentences("en", 60, 1), "vt": sentences("de", 60, 1)}
        for name, lines in zip(
            ("train.src", "train.trg", "val.src", "val.trg"), (texts | changed).values(), strict=True
        ):
            (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        EagerRun(tmp_path, tmp_path / "model").train(f"--max-updates 1 {flags}")
        return re.findall("Warning: (.*)", capsys.readouterr().err)

    return train


def lengths(seed, count=2000):
    chance = np.random.RandomState(seed)
    first = chance.lognormal(4, 0.4, count)
    return first.astype(int), (first * chance.lognormal(0.1, 0.15, count)).astype(int)


def test_a_shift_is_found_where_it_begins_and_aligned_or_sorted_text_has_none():
    for seed in range(20):
        (first, second), start, offset = lengths(seed), 90 * seed, [-3, -1, 1, 2][seed % 4]
        order = np.argsort(first)
        assert not [*find_shifts(first, second), *find_shifts(first[order], second[order])]
        second[start:] = np.roll(second[start:], offset)
        found = min(find_shifts(first, second))
        assert found.offset == offset and abs(found.start - start) <= 12


def test_a_short_stretch_only_warns_and_a_dialogue_is_no_shift():
    first, second = lengths(0)
    second[500:600] = np.roll(second[500:600], 1)
    (warning,) = check_alignment("it", first, second, str, ("source", "target"))
    assert re.search(r"about (49|50)\d\b", warning)
    (unrelated,) = check_alignment("it", first[:-1], first[1:], str, ("source", "target"))
    assert "correlation" in unrelated


@pytest.mark.parametrize("flags", ["", "--dry-run"])
def test_shifted_targets_are_refused_with_their_line(train_on, flags):
    targets = sentences("de")
    with pytest.raises(UserError, match=r"train\.trg.* line 1[23]\d\b"):
        train_on(flags, t=[*targets[:129], *targets[130:], "ein"])


@pytest.mark.parametrize(
    ("flags", "changed", "warning"),
    [
        ("--subword unigram", {}, None),
        ("--subword unigram", {"vt": sentences("fr", 60, 1)}, "validation target .*another language"),
        ("--dry-run", {"vt": sentences("en", 60, 1)}, "copies"),
        ("", {"vs": sentences("de", 60, 1), "vt": sentences("en", 60, 1)}, "swapped"),
        ("", {"vt": sentences("de", 60, 2)}, None),
        ("--subword bpe", {"t": [line.replace("au", "a@@ u") for line in sentences("de")]}, "train.* already .*@@"),
        ("--subword bpe", {"vt": [line.replace("au", "a@@ u") for line in sentences("de", 60, 1)]}, "val.*@@"),
    ],
)
def test_a_mistake_in_the_text_is_named(train_on, flags, changed, warning):
    found = train_on(flags, **changed)
    assert any(re.search(warning, line) for line in found) if warning else not found


@pytest.mark.parametrize(
    ("lines", "form"),
    [
        (["Two dogs play, in the snow."], Form.RAW),
        (["Où est-il ? Il dort, là.", "Il part."], Form.RAW),
        (["两只狗在玩。"], Form.RAW),
        (["สุนัขสองตัวเล่นอยู่ในหิมะ"], Form.RAW),
        ([f"Acme{number} red chair" for number in range(600)], Form.RAW),
        (["Mr. Smith sleeps , here .", "he left ."], Form.TOKENIZED),
        (["两 只 狗 在 玩 。"], Form.TOKENIZED),
        (["3 1 4 1 5"], Form.TOKENIZED),
        (["Two do@@ gs play."], Form.SUBWORDS),
        (["▁Two ▁dog s ▁play ."], Form.SUBWORDS),
    ],
)
def test_the_form_of_a_text(lines, form):
    assert form_of(lines) is form


def test_raw_text_gets_subwords_with_bytes_and_the_log_names_its_preset(tmp_path):
    run = raw_text.run_on(tmp_path, raw_text.PAIRS)
    run.train("--max-updates 1 --execution eager")
    assert "<0xC5>" in (run.folder / "vocab.src.0.json").read_text() and "--config translation/small " in run.log
    assert run.train("--max-updates 2 --execution eager").new_updates == 1 and load(run.folder).translate(["Ł."])


@pytest.mark.parametrize("flags", ["--subword none", "--num-words 10"])
def test_raw_text_stays_in_words_where_a_flag_asks_for_them(tmp_path, flags):
    run = raw_text.run_on(tmp_path, raw_text.PAIRS)
    run.train(f"--max-updates 1 --execution eager {flags}")
    assert not (run.folder / "subword.model").exists()


def test_a_run_that_began_on_whole_words_keeps_them(tmp_path):
    run = raw_text.run_on(tmp_path, raw_text.PAIRS)
    run.train("--max-updates 1 --execution eager --subword none")
    arguments = run.folder / "args.yaml"
    arguments.write_text(arguments.read_text().replace("subword: none", "subword: null"))
    assert run.train("--max-updates 2 --execution eager").new_updates == 1
    assert not (run.folder / "subword.model").exists()
