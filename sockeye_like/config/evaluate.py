"""The settings of the evaluate command."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.data import TextOptions
from sockeye_like.config.options import option
from sockeye_like.config.runtime import LogOptions

_FILES = kinds.several(kinds.INPUT_FILE)


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(TextOptions, LogOptions):
    """Score outputs against references, from 0 to 100."""

    references: tuple[str, ...] = option((), _FILES, "One or more files of correct outputs.", "-r", required=True)
    hypotheses: tuple[str, ...] = option(
        (), _FILES, "The outputs of one or more systems; the first is the baseline. Unset, standard input.", "-i"
    )
    metrics: tuple[str, ...] = option(
        ("bleu", "chrf", "ter"),
        kinds.several(kinds.choice("bleu", "chrf", "ter", "rouge1", "rouge2", "rougel", "wer", "cer")),
        "The scores to give.",
    )
    tokenize: str = option(
        "none",
        kinds.choice("none", "13a", "intl", "zh", "char"),
        "How BLEU splits words. none suits tokenised text; 13a, sacrebleu's default, suits raw text.",
    )
    offset: float = option(0.01, kinds.NOT_NEGATIVE, "What BLEU counts in place of an n-gram count of zero.")
    sentence: bool = option(False, kinds.SWITCH, "Score each line by itself.", "-s")
    not_strict: bool = option(False, kinds.SWITCH, "Score the lines that all files have, with a warning.", "-n")

    def own_notes(self) -> Iterator[str]:
        if "bleu" not in self.metrics:
            yield from self.without_effect("without the metric bleu", "tokenize", "offset")
