"""The table of the built-in metrics. It imports none of them, so that reading the flags stays quick."""

from typing import NamedTuple


class MetricSpec(NamedTuple):
    #: A module of `sockeye_like.metrics`, whose function of the metric's name makes it from a tokenizer's name
    module: str
    higher_is_better: bool
    #: The checkpoint decoder that reports it: text or speech
    decoder: str
    #: Whether its time grows with the square of a line's length, so that evaluate refuses a very long line
    is_quadratic: bool = False


#: The metrics that compare outputs with references
CORPUS_METRICS = {
    "bleu": MetricSpec("bleu", True, "text"),
    "chrf": MetricSpec("bleu", True, "text"),
    "ter": MetricSpec("ter", False, "text"),
    "rouge1": MetricSpec("rouge", True, "text"),
    "rouge2": MetricSpec("rouge", True, "text"),
    "rougel": MetricSpec("rouge", True, "text", is_quadratic=True),
    "wer": MetricSpec("error_rates", False, "speech", is_quadratic=True),
    "cer": MetricSpec("error_rates", False, "speech", is_quadratic=True),
}
TEXT_METRICS = tuple(name for name, spec in CORPUS_METRICS.items() if spec.decoder == "text")
SPEECH_METRICS = tuple(name for name, spec in CORPUS_METRICS.items() if spec.decoder == "speech")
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


def directions(*names: str) -> dict[str, bool]:
    return {name: HIGHER_IS_BETTER[name] for name in names}
