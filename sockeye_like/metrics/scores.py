"""Scores of outputs against references, from 0 to 100. Error rates can pass 100.

Each is a function of numbers that add up over the lines, which serves a corpus, a sentence and resampling alike.
"""

import collections
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jiwer
import numpy as np
import sacrebleu
from numpy.typing import NDArray

Lines = Sequence[str]
_SHUFFLES = 10_000


@dataclass(frozen=True)
class CorpusMetric:
    #: From one output and its references to that line's numbers
    count: Callable[[str, Lines], Sequence[float]]
    #: From their sums to the score
    score: Callable[[Sequence[float]], float]
    #: sacrebleu's, once something has been counted
    signature: Callable[[], object] | None = None

    def counts(self, hypotheses: Lines, references: Sequence[Lines]) -> NDArray[np.float64]:
        """(lines, numbers). `references` holds one list of lines for each reference."""
        lines = zip(hypotheses, zip(*references, strict=True), strict=True)
        return np.array([self.count(hypothesis, own) for hypothesis, own in lines], np.float64)

    def __call__(self, hypotheses: Lines, references: Lines) -> float:
        return self.score(self.counts(hypotheses, [references]).sum(0).tolist())


def corpus_metrics(tokenize: str, bleu_floor: float | None = None) -> dict[str, CorpusMetric]:
    """Without `bleu_floor`, BLEU is smoothed as sacrebleu does by default."""
    smoothing: dict[str, Any] = {"smooth_method": "floor", "smooth_value": bleu_floor, "effective_order": True}
    return {
        "bleu": _sacrebleus(sacrebleu.BLEU(tokenize=tokenize, force=True, **({} if bleu_floor is None else smoothing))),
        "chrf": _sacrebleus(sacrebleu.CHRF()),
        "ter": _sacrebleus(sacrebleu.TER()),
        "rouge1": CorpusMetric(partial(_best_f_score, partial(_common_ngrams, 1)), _percentage),
        "rouge2": CorpusMetric(partial(_best_f_score, partial(_common_ngrams, 2)), _percentage),
        "rougel": CorpusMetric(partial(_best_f_score, _common_subsequence), _percentage),
        "wer": CorpusMetric(partial(_fewest_edits, jiwer.process_words), _percentage),
        "cer": CorpusMetric(partial(_fewest_edits, jiwer.process_characters), _percentage),
    }


def length_ratio(hypotheses: Lines, references: Lines) -> float:
    pairs = zip(hypotheses, references, strict=True)
    return statistics.fmean(len(hypothesis.split()) / max(1, len(reference.split())) for hypothesis, reference in pairs)


def paired_p_value(metric: CorpusMetric, one: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    """Approximate randomization: how often swapping the two systems' lines at random leaves as wide a gap."""
    ones, others, change = one.sum(0), other.sum(0), other - one

    def gap(moved: NDArray[np.float64]) -> float:
        return abs(metric.score((ones + moved).tolist()) - metric.score((others - moved).tolist()))

    # A tie counts, or two equal systems would differ significantly.
    observed = gap(np.zeros_like(ones)) - 1e-9
    random = np.random.default_rng(0)
    as_wide = sum(gap((random.random(len(one)) < 0.5) @ change) >= observed for _ in range(_SHUFFLES))
    return (as_wide + 1) / (_SHUFFLES + 1)


def _sacrebleus(metric: Any) -> CorpusMetric:
    """Through the two methods by which sacrebleu's own significance tests take a metric apart."""
    return CorpusMetric(
        lambda hypothesis, references: metric._extract_corpus_statistics([hypothesis], [[one] for one in references])[
            0
        ],
        lambda sums: float(metric._compute_score_from_stats(list(sums)).score),
        metric.get_signature,
    )


def _percentage(sums: Sequence[float]) -> float:
    return 100 * sums[0] / max(1, sums[1])


def _fewest_edits(align: Callable[[str, str], Any], hypothesis: str, references: Lines) -> tuple[int, int]:
    """The edits to the nearest reference, and that one's length."""
    found = [align(" ".join(reference.split()), " ".join(hypothesis.split())) for reference in references]
    counts = [(one.substitutions + one.deletions + one.insertions, len(one.references[0])) for one in found]
    return min(counts, key=lambda pair: (pair[0], -pair[1]))


def _best_f_score(
    common: Callable[[Lines, Lines], tuple[int, int]], hypothesis: str, references: Lines
) -> tuple[float, int]:
    """`common` gives the units that two lists of words share, and the units that they have between them."""
    counts = [common(hypothesis.split(), reference.split()) for reference in references]
    return max(2 * shared / max(1, total) for shared, total in counts), 1


def _common_ngrams(order: int, one: Lines, other: Lines) -> tuple[int, int]:
    first, second = (
        collections.Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))
        for words in (one, other)
    )
    return (first & second).total(), first.total() + second.total()


def _common_subsequence(one: Lines, other: Lines) -> tuple[int, int]:
    above = [0] * (len(other) + 1)
    for word in one:
        row = [0]
        for place, other_word in enumerate(other):
            row.append(above[place] + 1 if word == other_word else max(row[-1], above[place + 1]))
        above = row
    return above[-1], len(one) + len(other)
