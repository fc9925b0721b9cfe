"""Checking the metric flags against the built-in and the custom metrics."""

import re
from collections.abc import Iterator, Sequence

from sockeye_like.config.options import flag
from sockeye_like.config.training import HIGHER_IS_BETTER, LOSS_METRICS, TrainerOptions
from sockeye_like.protocols import Metric

_UNSUPPORTED = {"length-ratio-mse": "length task", "bow-perplexity": "vocabulary selection"}
_TAKEN = {*HIGHER_IS_BETTER, *_UNSUPPORTED, "avg-sec-per-sent", "decode-walltime"}


def metric_faults(options: TrainerOptions, custom: Sequence[Metric]) -> Iterator[str]:
    names = [metric.name for metric in custom]
    for name in dict.fromkeys(names):
        if not re.fullmatch(r"\w[\w.+@-]*", name):
            yield f"The metric name {name!r} may hold only letters, digits and, after the first, - _ . + @"
        elif name in _TAKEN or names.count(name) > 1:
            yield f"There already is a metric {name!r}. Choose another name."
    if names and not options.decode_and_evaluate:
        yield "Custom metrics score decoded text, so --decode-and-evaluate cannot be 0."
    for setting in ("optimized_metric", "cache_metric"):
        name = getattr(options, setting)
        if name in _UNSUPPORTED:
            yield f"{flag(setting)} {name} is not supported: this release has no {_UNSUPPORTED[name]}."
        elif name not in (*options.metric_names, *names):
            yield f"{flag(setting)} takes one of {', '.join([*options.metric_names, *names])}, not {name!r}."
        elif name not in LOSS_METRICS and not options.decode_and_evaluate:
            yield f"{flag(setting)} {name} needs decoded text, so --decode-and-evaluate cannot be 0."
