"""BLEU, as sacrebleu computes it."""

import dataclasses
from typing import Any

import sacrebleu

from sockeye_like.metrics.scores import CorpusMetric, from_sacrebleu


def bleu(tokenize: str, floor: float | None = None) -> CorpusMetric:
    """`floor` replaces an n-gram count of zero. Without it, BLEU is smoothed as sacrebleu does by default."""
    smoothing: dict[str, Any] = {"smooth_method": "floor", "smooth_value": floor, "effective_order": True}
    metric = from_sacrebleu(sacrebleu.BLEU(tokenize=tokenize, force=True, **({} if floor is None else smoothing)))
    for_a_line = from_sacrebleu(sacrebleu.BLEU(smooth_method="add-k", effective_order=True))
    return dataclasses.replace(metric, ranking_score=for_a_line.score)
