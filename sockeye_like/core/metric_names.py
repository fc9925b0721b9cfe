"""The table of the built-in metrics, and the names that are free. It imports no metric, so that flags read quickly."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from sockeye_like.core.protocols import Metric


class MetricSpec(NamedTuple):
    #: A module of `sockeye_like.metrics`, whose function of the metric's name makes it from a tokenizer's name
    module: str
    higher_is_better: bool
    #: The checkpoint decoder that has it: text or speech
    decoder: str
    #: Unless a run asks for it, one that is only recorded stands in the ``metrics`` file, where Sockeye has it.
    at_checkpoints: Literal["reported", "recorded", "on request"] = "on request"
    #: Whether its time grows with the square of a line's length, so that a very long line is refused
    is_quadratic: bool = False


#: The metrics of decoded text, for checkpoints, evaluate and rerank
CORPUS_METRICS = {
    "bleu": MetricSpec("bleu", True, "text", "reported"),
    "chrf": MetricSpec("chrf", True, "text", "reported"),
    "ter": MetricSpec("ter", False, "text", "reported"),
    "rouge1": MetricSpec("rouge", True, "text", "recorded"),
    "rouge2": MetricSpec("rouge", True, "text", "recorded"),
    "rougel": MetricSpec("rouge", True, "text", "recorded", is_quadratic=True),
    "isometric-lc": MetricSpec("isometric", False, "text"),
    "wer": MetricSpec("error_rates", False, "speech", "reported", is_quadratic=True),
    "cer": MetricSpec("error_rates", False, "speech", "reported", is_quadratic=True),
}
TEXT_METRICS = tuple(name for name, spec in CORPUS_METRICS.items() if spec.decoder == "text")
SPEECH_METRICS = tuple(name for name, spec in CORPUS_METRICS.items() if spec.decoder == "speech")
#: Speech has these too, and reports them where it is translated.
TRANSLATION_METRICS = ("bleu", "chrf")
#: The metrics that need no decoding
LOSS_METRICS = ("perplexity", "accuracy", "loss")
LENGTH_METRIC = "length-ratio-mse"
#: Every metric that can rank checkpoints
HIGHER_IS_BETTER = {
    "perplexity": False,
    "accuracy": True,
    **{name: spec.higher_is_better for name, spec in CORPUS_METRICS.items()},
    "loss": False,
    LENGTH_METRIC: False,
}
#: Keys of the ``metrics`` file, as in Sockeye
DECODING_TIMES = "decode-walltime", "avg-sec-per-sent"
METRIC_NAME = re.compile(r"\w[\w.+@-]*")
_UNITS = ("tokens", "labels", "items")
#: What the reports on training already have
_TAKEN_BY_TRAINING = {*LOSS_METRICS, "learning-rate", "gradient-norm", *(f"{unit}-per-second" for unit in _UNITS)}


def loss_name_errors(names: Iterable[object], metrics: Sequence[Metric]) -> Iterator[str]:
    """Check the names of a user's losses."""
    for name in names:
        is_free = isinstance(name, str) and METRIC_NAME.fullmatch(name) and name not in _TAKEN_BY_TRAINING
        if not is_free or name in [metric.name for metric in metrics]:
            yield (
                f"A part of the loss cannot be called {name!r}. Choose a name that no metric has, of letters, digits "
                "and, after the first, - _ . + @"
            )


def directions(*names: str) -> dict[str, bool]:
    return {name: HIGHER_IS_BETTER[name] for name in names}
