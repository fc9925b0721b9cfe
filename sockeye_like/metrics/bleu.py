"""BLEU and chrF, as sacrebleu computes them."""

from collections.abc import Callable, Sequence
from typing import Any

import sacrebleu

from sockeye_like.metrics.scores import CorpusMetric, Lines


def bleu(tokenize: str, floor: float | None = None) -> CorpusMetric:
    """`floor` replaces an n-gram count of zero. Without it, BLEU is smoothed as sacrebleu does by default."""
    smoothing: dict[str, Any] = {"smooth_method": "floor", "smooth_value": floor, "effective_order": True}
    return from_sacrebleu(sacrebleu.BLEU(tokenize=tokenize, force=True, **({} if floor is None else smoothing)))


def chrf(tokenize: str) -> CorpusMetric:
    return from_sacrebleu(sacrebleu.CHRF())


def from_sacrebleu(metric: Any, split: Callable[[str], str] = str) -> CorpusMetric:
    """This calls the two private methods that sacrebleu's own significance tests use."""

    def count(hypothesis: str, references: Lines) -> Any:
        return metric._extract_corpus_statistics([hypothesis], [[reference] for reference in references])[0]

    def score(sums: Sequence[float]) -> float:
        return float(metric._compute_score_from_stats(list(sums)).score)

    return CorpusMetric(count, score, metric.get_signature, split)
