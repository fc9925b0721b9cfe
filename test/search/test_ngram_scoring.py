import itertools
import math

import pytest

from sockeye_like.search.ctc import PrefixSearch
from sockeye_like.search.ngram import LexiconFreeScorer, LexiconScorer, WordScores, read_arpa
from test.search.test_arpa import ARPA, decimal_log
from test.search.test_ctc import frames, paths_by_text, searched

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
    spelling = LexiconFreeScorer(WordScores(model, 0.7, 1.5, 0.4), [(one.strip(), one[:1] == " ") for one in pieces])
    assert searched(scores, model=spelling) == (
        list(max(found, key=found.get)),
        pytest.approx(max(found.values()), abs=1e-4),
    )


def readings(labels):
    if not labels:
        yield ()
    for word, own in LEXICON:
        if labels[: len(own)] == own:
            yield from ((word, *rest) for rest in readings(labels[len(own) :]))


def separated_readings(labels):
    groups = [tuple(group) for is_space, group in itertools.groupby(labels, lambda label: label == 3) if not is_space]
    return itertools.product(*([word for word, own in LEXICON if own == group] for group in groups))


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
    assert tuple(one.word for one in emissions if one.word) in [words for own, words in found if own > score - 1e-4]
