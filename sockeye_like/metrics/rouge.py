"""ROUGE-1, ROUGE-2 and ROUGE-L: the mean over the lines of the F-score against the nearest reference."""

import collections
from collections.abc import Callable
from functools import partial

from rapidfuzz.distance import LCSseq

from sockeye_like.metrics.scores import CorpusMetric, Lines, percentage, word_splitter


def rouge1(tokenize: str) -> CorpusMetric:
    return _rouge(partial(_common_ngrams, 1), tokenize)


def rouge2(tokenize: str) -> CorpusMetric:
    return _rouge(partial(_common_ngrams, 2), tokenize)


def rougel(tokenize: str) -> CorpusMetric:
    return _rouge(_common_subsequence, tokenize)


def _rouge(common: Callable[[Lines, Lines], tuple[int, int]], tokenize: str) -> CorpusMetric:
    """`common` gives the units that two lists of words share, and the units that they have between them."""

    def count(hypothesis: str, references: Lines) -> tuple[float, int]:
        counts = [common(hypothesis.split(), reference.split()) for reference in references]
        return max(2 * shared / max(1, total) for shared, total in counts), 1

    return CorpusMetric(count, percentage, split=word_splitter(tokenize))


def _common_ngrams(order: int, hypothesis: Lines, reference: Lines) -> tuple[int, int]:
    first, second = (
        collections.Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))
        for words in (hypothesis, reference)
    )
    return (first & second).total(), first.total() + second.total()


def _common_subsequence(hypothesis: Lines, reference: Lines) -> tuple[int, int]:
    return LCSseq.similarity(hypothesis, reference), len(hypothesis) + len(reference)
