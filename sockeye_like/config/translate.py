"""The settings of the translate command."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds, unsupported
from sockeye_like.config.data import TextOptions
from sockeye_like.config.decoding import EngineOptions, SearchOptions
from sockeye_like.config.factors import factor_files
from sockeye_like.config.options import option
from sockeye_like.config.runtime import DeviceOptions, LogOptions


@dataclass(frozen=True, kw_only=True)
class TranslateConfig(EngineOptions, SearchOptions, TextOptions, DeviceOptions, LogOptions):
    """Translate text, one line out for each line in."""

    unsupported = unsupported.TRANSLATE

    input: str | None = option(None, kinds.INPUT_FILE, "The text to translate. Unset, standard input.", "-i")
    input_factors: tuple[str, ...] = factor_files(
        "A file for each factor of --input. Unset, tokens are word|factor|...", "-if"
    )
    output: str | None = option(None, kinds.OUTPUT_FILE, "Where to write. Unset, standard output.", "-o")
    json_input: bool = option(False, kinds.SWITCH, 'Each line is a JSON object with a "text".')
    output_type: str = option(
        "translation",
        kinds.choice("translation", "score", "translation_with_score", "translation_with_factors", "benchmark", "json"),
        "What each line of the output holds.",
    )
    chunk_size: int | None = option(
        None, kinds.integer(1), "Lines to read and sort together. Unset, 1 at batch size 1 and else 500 batches."
    )
    bucket_width: int = option(10, kinds.integer(0), "Not needed: batches come from sorted lengths.")

    def own_faults(self) -> Iterator[str]:
        if self.input_factors and (self.json_input or not self.input):
            yield '--input-factors needs a plain --input. Elsewhere write word|factor, or in JSON give "factors".'

    def own_notes(self) -> Iterator[str]:
        if self.changed("bucket_width"):
            yield "--bucket-width: not needed, since batches come from sorted lengths."
        if self.nbest_size > 1 and self.output_type != "json":
            yield "The output is JSON, since only that can hold an n-best list."
