"""The names of the built-in metrics, and whether each is better high or low."""

LENGTH_METRIC = "length-ratio-mse"
#: The metrics that can rank checkpoints, and whether higher is better.
HIGHER_IS_BETTER = {
    "perplexity": False,
    "accuracy": True,
    "bleu": True,
    "chrf": True,
    "ter": False,
    "rouge1": True,
    "rouge2": True,
    "rougel": True,
    "wer": False,
    "cer": False,
    "loss": False,
    LENGTH_METRIC: False,
}
#: Those among them that need no decoding, and those that each task's decoder gives.
LOSS_METRICS = ("perplexity", "accuracy", "loss")
TEXT_METRICS = ("bleu", "chrf", "ter", "rouge1", "rouge2", "rougel")
SPEECH_METRICS = ("wer", "cer")


def directions(*names: str) -> dict[str, bool]:
    return {name: HIGHER_IS_BETTER[name] for name in names}
