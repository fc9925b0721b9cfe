"""Making the metrics that `CORPUS_METRICS` lists, for checkpoints, evaluate and rerank alike."""

import importlib
from collections.abc import Collection

from sockeye_like.core.metric_names import CORPUS_METRICS
from sockeye_like.metrics.scores import CorpusMetric


def corpus_metric(name: str, tokenize: str) -> CorpusMetric:
    """`tokenize` names the tokenizer of sacrebleu that suits the text."""
    module = importlib.import_module(f"sockeye_like.metrics.{CORPUS_METRICS[name].module}")
    metric: CorpusMetric = getattr(module, name.replace("-", "_"))(tokenize)
    return metric


def checkpoint_metrics(
    names: Collection[str], tokenize: str, asked: Collection[str]
) -> tuple[dict[str, CorpusMetric], list[str]]:
    """Which of these metrics a checkpoint decoder computes, and the names of those that it reports."""
    uses = {name: "reported" if name in asked else CORPUS_METRICS[name].at_checkpoints for name in names}
    computed = {name: corpus_metric(name, tokenize) for name, use in uses.items() if use != "on request"}
    return computed, [name for name, use in uses.items() if use == "reported"]
