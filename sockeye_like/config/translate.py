"""The settings of the search and of the translate command."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds, unsupported
from sockeye_like.config.data import TextOptions
from sockeye_like.config.options import Options, option
from sockeye_like.config.runtime import DeviceOptions, LogOptions


@dataclass(frozen=True, kw_only=True)
class SearchOptions(Options):
    """Search."""

    beam_size: int = option(5, kinds.integer(1), "Hypotheses to keep at each step.", "-b")
    greedy: bool = option(False, kinds.SWITCH, "Take the likeliest token at each step, as a beam of 1 does.", "-g")
    batch_size: int = option(1, kinds.integer(1), "Sentences to decode at once. 32 is much faster on a file.")
    max_input_length: int | None = option(
        None, kinds.integer(1), "Translate longer inputs in pieces. At most, and if unset, the model's own limit."
    )
    max_output_length: int | None = option(
        None, kinds.integer(1), "The most tokens to produce. Unset, it follows from the input's length."
    )
    max_output_length_num_stds: int = option(
        2,
        kinds.integer(),
        "The output may be this many standard deviations longer than is usual; a negative number allows twice "
        "the input.",
    )
    length_penalty_alpha: float = option(
        1.0, kinds.NOT_NEGATIVE, "Costs are divided by ((beta + length) / (beta + 1)) ^ alpha."
    )
    length_penalty_beta: float = option(0.0, kinds.NOT_NEGATIVE, "See --length-penalty-alpha.")

    def own_faults(self) -> Iterator[str]:
        if self.greedy and self.beam_size > 1 and self.changed("beam_size"):
            yield f"--greedy keeps one hypothesis, but --beam-size is {self.beam_size}. Leave one of them out."


@dataclass(frozen=True, kw_only=True)
class TranslateConfig(SearchOptions, TextOptions, DeviceOptions, LogOptions):
    """Translate text, one line out for each line in."""

    unsupported = unsupported.TRANSLATE

    models: tuple[str, ...] = option((), kinds.several(kinds.FOLDER), "The model folder.", "-m", required=True)
    checkpoints: tuple[int, ...] = option(
        (), kinds.several(kinds.integer(0)), "The checkpoint to use in place of the best.", "-c"
    )
    input: str | None = option(None, kinds.INPUT_FILE, "The text to translate. Unset, standard input.", "-i")
    output: str | None = option(None, kinds.OUTPUT_FILE, "Where to write. Unset, standard output.", "-o")
    chunk_size: int | None = option(
        None, kinds.integer(1), "Lines to read and sort together. Unset, 1 at batch size 1 and else 500 batches."
    )
    bucket_width: int = option(10, kinds.integer(0), "Not needed: batches come from sorted lengths.")

    def own_faults(self) -> Iterator[str]:
        if len(self.models) > 1 or len(self.checkpoints) > 1:
            yield "Several --models or --checkpoints are not supported: this release has no ensembles."

    def own_notes(self) -> Iterator[str]:
        if self.changed("bucket_width"):
            yield "--bucket-width: not needed, since batches come from sorted lengths."
