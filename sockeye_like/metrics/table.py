"""Making the metrics that `CORPUS_METRICS` lists."""

import importlib

from sockeye_like.core.metric_names import CORPUS_METRICS
from sockeye_like.metrics.scores import CorpusMetric


def corpus_metrics(tokenize: str) -> dict[str, CorpusMetric]:
    """Every metric of the table, for text that sacrebleu's tokenizer of this name suits."""
    return {
        name: getattr(importlib.import_module(f"sockeye_like.metrics.{spec.module}"), name)(tokenize)
        for name, spec in CORPUS_METRICS.items()
    }
