import gzip
import itertools
import math

import pytest

from sockeye_like import UserError
from sockeye_like.search.ctc import PrefixSearch
from sockeye_like.search.ngram import LexiconFreeScorer, LexiconScorer, WordScores, read_arpa
from test.helpers.ctc_paths import frames, paths_by_text, searched

ARPA = """Some text, which names the mark \\data\\ and has
ngram 1=nr

\\data\\
ngram 1=7
ngram 2=3
ngram 3=1

\\1-grams:
-99\t<s>\t-0.5
-0.7\t</s>
-2\t<UNK>\t0
-0.6 a -0.25
-0.9 b -0.125
-1.1 ab
-1.3 bé -0.3

\\2-grams:
-0.2 <s> a -0.75
-0.3 a b -0.4
-0.1 b </s>

\\3-grams:
-0.05 <s> a b

\\end\\
"""


def decimal_log(model, sentence):
    history, total = model.start, 0
    for word in [*sentence.split(), "</s>"]:
        history, score = model.after(history, word)
        total += score
    return total / math.log(10)


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: ("\ufeff" + text.replace("\n", " \r\n").strip()).encode(),
        lambda text: text.replace("\n", "\r").encode(),
    ],
)
def test_backing_off_by_hand(text_file, saved):
    model = read_arpa(str(text_file(gzip.compress(saved(ARPA)), "a.arpa.gz")), "utf-8")
    assert decimal_log(model, "a b") == pytest.approx(-0.2 - 0.05 - 0.4 - 0.1)
    assert decimal_log(model, "a a") == pytest.approx(-0.2 - 0.75 - 0.25 - 0.6 - 0.25 - 0.7)
    assert decimal_log(model, "bé what") == pytest.approx(-0.5 - 1.3 - 0.3 - 2 - 0.7)
    assert model.likeliest("b") == pytest.approx(-0.9 * math.log(10)) and model.likeliest("ba") is None


def test_ids_whose_bytes_end_in_zeros(text_file):
    unigrams = "".join(f"-3 w{number} -1\n" for number in range(600))
    text = f"\\data\\\nngram 1=600\nngram 2=2\n\\1-grams:\n{unigrams}\\2-grams:\n-1 w0 w256\n-2 w256 w0\n\\end\\\n"
    model = read_arpa(str(text_file(text)), "utf-8")
    assert [decimal_log(model, line) for line in ("w0 w256 w0", "w0 w512")] == pytest.approx([-6, -7])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n\\data\\\n", "", "ARPA"),
        ("ngram 2=3", "ngram 2=4", "line 23: .*2-gram"),
        ("ngram 2=3", "ngram 2=2", r"line 21: .*\\3-grams:"),
        ("ngram 3=1", "ngram 3=999999999", "100,000,000"),
        ("-0.3 a b", "-0.3 a c", "line 20"),
        ("-0.3 a b", "nan a b", "line 20"),
        ("-0.3 a b", "1e39 a b", "line 20"),
        ("Some text", "iARPA\n", "iARPA"),
        ("Some text", "mmap lm format version 5\n\0\0", "KenLM"),
        ("-0.05 <s> a b\n\n\\end\\\n", "", "1 3-grams"),
        ("\\end\\", "", r"\\end\\"),
    ],
)
def test_damage_is_named(text_file, old, new, message):
    with pytest.raises(UserError, match=message):
        read_arpa(str(text_file(ARPA.replace(old, new))), "utf-8")


def test_of_two_encodings_of_a_word_the_likelier_counts(text_file):
    unigrams, bigrams = "-5 \ufeffé\n-1 é -1\n-4 e\u0301\n-2 z\n", "-0.5 z é\n-3 z e\u0301\n"
    text = f"\\data\\\nngram 1=4\nngram 2=2\n\\1-grams:\n{unigrams}\\2-grams:\n{bigrams}\\end\\\n"
    model = read_arpa(str(text_file(text)), "utf-8")
    assert decimal_log(model, "é z é") == pytest.approx(-1 - 1 - 2 - 0.5)
    assert model.likeliest("z") == pytest.approx(-2 * math.log(10))


def test_both_spellings_of_unknown_and_a_no_break_space_in_a_word(text_file):
    path = text_file("\\data\\\nngram 1=3\n\\1-grams:\n-1\t<unk>\n-2\t<UNK>\n-3\t10\u00a0000\t-1\n\\end\\\n")
    model = read_arpa(str(path), "utf-8")
    scores = [model.after((), word)[1] / math.log(10) for word in ("other", "<UNK>", "10\u00a0000")]
    assert scores == pytest.approx([-1, -2, -3])


LEXICON = [("a", (1,)), ("b", (2,)), ("ab", (1, 2)), ("bé", (1, 2)), ("bé", (2, 2)), ("new", (2, 1, 2))]


@pytest.fixture
def model(text_file):
    return read_arpa(str(text_file(ARPA)), "utf-8")


def total(model, words, paths, penalty=0):
    unknown = sum(word not in model for word in words)
    language = 0.7 * math.log(10) * decimal_log(model, " ".join(words))
    return math.log(sum(paths.values())) + language + 1.5 * len(words) - penalty * unknown


@pytest.mark.parametrize("pieces", [["a", "b", " "], [" a", "b", " b"]])
@pytest.mark.parametrize("seed", range(6))
def test_free_spelling_by_enumeration(model, seed, pieces):
    scores, pieces = frames(seed, 5, 4), ["", *pieces]
    found = {
        text: total(model, "".join(pieces[label] for label in text).split(), paths, penalty=0.4)
        for text, paths in paths_by_text(scores).items()
    }
    spelling = LexiconFreeScorer(
        WordScores(model, 0.7, 1.5, 0.4), [(piece.strip(), piece[:1] == " ") for piece in pieces]
    )
    assert searched(scores, model=spelling) == (
        list(max(found, key=found.get)),
        pytest.approx(max(found.values()), abs=1e-4),
    )


def readings(labels):
    if not labels:
        yield ()
    for word, spelling in LEXICON:
        if labels[: len(spelling)] == spelling:
            yield from ((word, *rest) for rest in readings(labels[len(spelling) :]))


def separated_readings(labels):
    groups = [tuple(group) for is_space, group in itertools.groupby(labels, lambda label: label == 3) if not is_space]
    return itertools.product(*([word for word, spelling in LEXICON if spelling == group] for group in groups))


@pytest.mark.parametrize(("separator", "parse"), [(None, readings), (3, separated_readings)])
@pytest.mark.parametrize("seed", range(6))
def test_a_lexicon_with_homophones_by_enumeration(model, seed, separator, parse):
    scores = frames(seed, 5, 4)
    found = [
        (total(model, words, paths), words) for text, paths in paths_by_text(scores).items() for words in parse(text)
    ]
    search = PrefixSearch(9999, LexiconScorer(WordScores(model, 0.7, 1.5, 0), LEXICON, separator))
    search.advance(scores)
    emissions, score = search.best(has_ended=True)
    assert score == pytest.approx(max(found)[0], abs=1e-4)
    assert tuple(emission.word for emission in emissions if emission.word) in [
        words for value, words in found if value > score - 1e-4
    ]
