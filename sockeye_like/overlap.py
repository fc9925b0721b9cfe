"""Scores of outputs against references, each from 0 to 100."""

import collections
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import sacrebleu
from sacrebleu.metrics.base import Metric as SacreMetric

Scorer = Callable[[list[str], list[str]], float]


def _bleu(pretokenized: bool) -> sacrebleu.BLEU:
    return sacrebleu.BLEU(tokenize="none" if pretokenized else "13a", force=True)


def bleu_signature(pretokenized: bool) -> str:
    bleu = _bleu(pretokenized)
    # The signature counts the references, so it exists only after scoring.
    bleu.corpus_score(["a"], [["a"]])
    return str(bleu.get_signature())


def translation_scorers(pretokenized: bool) -> dict[str, Scorer]:
    return {
        "bleu": partial(_corpus_score, _bleu(pretokenized)),
        "chrf": partial(_corpus_score, sacrebleu.CHRF()),
        "ter": partial(_corpus_score, sacrebleu.TER()),
        "rouge1": partial(_mean_f_score, partial(_common_ngrams, 1)),
        "rouge2": partial(_mean_f_score, partial(_common_ngrams, 2)),
        "rougel": partial(_mean_f_score, _common_subsequence),
    }


def length_ratio(hypotheses: list[str], references: list[str]) -> float:
    pairs = zip(hypotheses, references, strict=True)
    return statistics.fmean(len(hypothesis.split()) / max(1, len(reference.split())) for hypothesis, reference in pairs)


def _corpus_score(metric: SacreMetric, hypotheses: list[str], references: list[str]) -> float:
    return float(metric.corpus_score(hypotheses, [references]).score)


#: From two lists of words to the units that they share and the units that they have between them.
_Overlap = Callable[[Sequence[str], Sequence[str]], tuple[int, int]]


def _mean_f_score(overlap: _Overlap, hypotheses: list[str], references: list[str]) -> float:
    counts = (overlap(one.split(), other.split()) for one, other in zip(hypotheses, references, strict=True))
    return 100 * statistics.fmean(2 * common / total if total else 0.0 for common, total in counts)


def _common_ngrams(order: int, one: Sequence[str], other: Sequence[str]) -> tuple[int, int]:
    first, second = (
        collections.Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))
        for words in (one, other)
    )
    return (first & second).total(), first.total() + second.total()


def _common_subsequence(one: Sequence[str], other: Sequence[str]) -> tuple[int, int]:
    above = [0] * (len(other) + 1)
    for word in one:
        row = [0]
        for place, other_word in enumerate(other):
            row.append(above[place] + 1 if word == other_word else max(row[-1], above[place + 1]))
        above = row
    return above[-1], len(one) + len(other)
