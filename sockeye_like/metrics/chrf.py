"""chrF, as sacrebleu computes it."""

import sacrebleu

from sockeye_like.metrics.scores import CorpusMetric, from_sacrebleu


def chrf(tokenize: str) -> CorpusMetric:
    return from_sacrebleu(sacrebleu.CHRF())
