"""The settings of the commands that serve every task: average and evaluate."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import option, same_as
from sockeye_like.config.runtime import CommandSettings, encoding_option
from sockeye_like.config.training import HIGHER_IS_BETTER, CheckpointOptions

_FILES = kinds.several(kinds.INPUT_FILE)


@dataclass(frozen=True, kw_only=True)
class AverageSettings(CommandSettings):
    description = "Average checkpoints, ours or Sockeye's."
    positional = "inputs"

    inputs: tuple[str, ...] = option(
        (), kinds.several(kinds.PATH), "A model folder to choose checkpoints from, or weight files.", required=True
    )
    output: str = option("", kinds.OUTPUT_FILE, "The file to write, such as MODEL/params.best.", "-o", required=True)
    n: int = option(4, kinds.integer(1), "How many checkpoints of a folder to average.", "-n")
    metric: str = option("perplexity", kinds.choice(*HIGHER_IS_BETTER), "The metric that ranks them.")
    strategy: str = same_as(CheckpointOptions, "cache_strategy")


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(CommandSettings):
    description = "Score outputs against references, from 0 to 100."

    references: tuple[str, ...] = option(
        (),
        kinds.several(dataclasses.replace(kinds.INPUT_FILE, may_be_folder=True)),
        "One or more files of correct outputs, or speech manifests.",
        "-r",
        required=True,
    )
    hypotheses: tuple[str, ...] = option(
        (), _FILES, "The outputs of one or more systems; the first is the baseline. By default standard input.", "-i"
    )
    metrics: tuple[str, ...] = option(
        ("bleu", "chrf", "ter"),
        kinds.several(kinds.choice("bleu", "chrf", "ter", "rouge1", "rouge2", "rougel", "wer", "cer")),
        "The metrics to compute. For a manifest the default is wer and cer.",
    )
    normalize: bool = option(False, kinds.SWITCH, "Ignore case and punctuation.")
    tokenize: str = option(
        "none",
        kinds.choice("none", "13a", "intl", "zh", "char"),
        "BLEU's tokenizer; zh and char also split for TER, ROUGE and WER. Unless it is given, it is none for tokenized "
        "text, 13a for raw text, and zh or char for a script without spaces.",
    )
    target_lang: str | None = option(None, kinds.NAME, "The language of the references, such as zh, for --tokenize.")
    offset: float = option(0.01, kinds.NOT_NEGATIVE, "BLEU's smoothing: what it uses for an n-gram count of zero.")
    sentence: bool = option(False, kinds.SWITCH, "Score each line by itself.", "-s")
    not_strict: bool = option(False, kinds.SWITCH, "Score the lines that all files have, with a warning.", "-n")
    report: str | None = option(
        None, kinds.OUTPUT_FILE, "Write an HTML page with confidence intervals, scores by length and marked lines."
    )
    source: str | None = option(None, kinds.INPUT_FILE, "The systems' input, to show beside the lines of --report.")
    encoding: str = encoding_option()

    def own_notes(self) -> Iterator[str]:
        yield from super().own_notes()
        if "bleu" not in self.metrics:
            yield from self.without_effect("without the metric bleu", "offset")
            if self.tokenize not in ("zh", "char"):
                yield from self.without_effect("without the metric bleu", "tokenize")
        if self.given("tokenize"):
            yield from self.without_effect("beside --tokenize", "target_lang")
        if not self.report:
            yield from self.without_effect("without --report", "source")
