"""The settings of the evaluate and rerank commands."""

import dataclasses
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.command import CommandSettings, encoding_option
from sockeye_like.config.options import having, not_using, option, using
from sockeye_like.core.metric_names import CORPUS_METRICS

_FILES = kinds.several(kinds.INPUT_FILE)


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
        kinds.several(kinds.choice(*CORPUS_METRICS)),
        "The metrics to compute. For a manifest the default is wer and cer.",
    )
    normalize: bool = option(False, kinds.SWITCH, "Ignore case and punctuation.")
    tokenize: str = option(
        "none",
        kinds.choice("none", "13a", "intl", "zh", "char"),
        "BLEU's tokenizer; zh and char also split for TER, ROUGE and WER. Unless it is given, it is none for tokenized "
        "text, 13a for raw text, and zh or char for a script without spaces.",
        requires=having(
            "the metric bleu, unless it is zh or char",
            lambda settings: "bleu" in settings.metrics or settings.tokenize in ("zh", "char"),
        ),
    )
    target_lang: str | None = option(
        None,
        kinds.NAME,
        "The language of the references, such as zh, for --tokenize and for a manifest's translations.",
    )
    offset: float = option(
        0.01, kinds.NOT_NEGATIVE, "BLEU's smoothing: what it uses for an n-gram count of zero.",
        requires=having("the metric bleu", lambda settings: "bleu" in settings.metrics),
    )  # fmt: skip
    sentence: bool = option(False, kinds.SWITCH, "Score each line by itself.", "-s")
    not_strict: bool = option(False, kinds.SWITCH, "Score the lines that all files have, with a warning.", "-n")
    report: str | None = option(
        None, kinds.OUTPUT_FILE, "Write an HTML page with confidence intervals, scores by length and marked lines."
    )
    source: str | None = option(
        None,
        kinds.INPUT_FILE,
        "The systems' input. Their outputs are then checked for omissions, changed numbers and loops.",
    )
    encoding: str = encoding_option()


@dataclass(frozen=True, kw_only=True)
class RerankSettings(CommandSettings):
    description = "Reorder the n-best lists of translate --nbest-size, by a reference or by the length of the source."

    reference: str = option("", kinds.INPUT_FILE, "The correct translations.", "-r", required=True)
    hypotheses: str = option("", kinds.INPUT_FILE, "The n-best lists, a line of JSON each.", "-hy", required=True)
    metric: str = option(
        "bleu",
        kinds.choice(*CORPUS_METRICS, "isometric-ratio", "isometric-diff"),
        'Any metric of evaluate. The isometric ones compare lengths with the line\'s "text", which '
        "translate --json-input keeps.",
        "-m",
    )
    isometric_alpha: float = option(
        0.5, kinds.NOT_NEGATIVE, "For isometric-ratio and isometric-diff: the weight of length beside the score.",
        requires=using("metric", "isometric-ratio", "isometric-diff"),
    )  # fmt: skip
    output: str | None = option(None, kinds.OUTPUT_FILE, "Where to write. By default standard output.", "-o")
    output_best: bool = option(False, kinds.SWITCH, "Write only the best translation of each list, as text.")
    output_best_non_blank: bool = option(
        False, kinds.SWITCH, "If that is blank, write the best that is not.", requires=using("output_best")
    )
    output_reference_instead_of_blank: bool = option(
        False, kinds.SWITCH, "If it is blank, write the reference.", requires=using("output_best")
    )
    return_score: bool = option(
        False, kinds.SWITCH, "Replace the model's scores with the metric's.", requires=not_using("output_best")
    )
    encoding: str = encoding_option()
