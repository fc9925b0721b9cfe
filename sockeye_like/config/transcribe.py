"""The settings of the transcribe command."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.data import TextOptions
from sockeye_like.config.options import Options, option
from sockeye_like.config.runtime import DeviceOptions, LogOptions


@dataclass(frozen=True, kw_only=True)
class RecognitionOptions(Options):
    """Search."""

    beam_size: int = option(5, kinds.integer(1), "Hypotheses to keep; 1 is greedy search.", "-b")
    ctc_weight: float | None = option(
        None,
        kinds.real("from 0 to 1", lambda share: 0 <= share <= 1),
        "CTC's share of the score in a model that was trained with one. Unset: 0.5 beside attention; a transducer "
        "takes only 0 or 1. With 1, CTC decodes alone.",
    )
    batch_size: int = option(16, kinds.integer(1), "Recordings, or pieces of one, to encode at once.")
    max_piece_seconds: float | None = option(
        None,
        kinds.real("at least 0.5", lambda seconds: seconds >= 0.5),
        "Cut longer recordings at their quietest places. Unset: a quarter more than the longest in training.",
    )


@dataclass(frozen=True, kw_only=True)
class TranscribeConfig(RecognitionOptions, TextOptions, DeviceOptions, LogOptions):
    """Turn speech into text, one line for each recording."""

    positional = "audio"

    audio: tuple[str, ...] = option((), kinds.several(kinds.PATH), "Audio files, in place of --input.")
    model: str = option("", kinds.FOLDER, "The model folder.", "-m", required=True)
    checkpoint: int | None = option(None, kinds.integer(0), "The checkpoint to use in place of the best.", "-c")
    input: str | None = option(None, kinds.INPUT_FILE, "A manifest of recordings; it needs no text.", "-i")
    output: str | None = option(None, kinds.OUTPUT_FILE, "Where to write. Unset, standard output.", "-o")
    output_type: str = option(
        "text", kinds.choice("text", "json"), "json adds the id, the score and, with CTC or a transducer, word times."
    )

    def own_faults(self) -> Iterator[str]:
        if bool(self.audio) == bool(self.input):
            yield "Give either audio files, or a manifest with --input."
