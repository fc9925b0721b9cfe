"""Settings for training a recogniser on chunks, so that it can stream."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, option

_FRAMES = kinds.integer(0, 6000)


@dataclass(frozen=True, kw_only=True)
class ChunkOptions(Options):
    """Speech: chunks."""

    chunk_frames: int = option(
        0, _FRAMES, "Encode chunks of this many 10 ms frames, each on its own, so that the model can stream."
    )
    chunk_left_context: int = option(0, _FRAMES, "Frames before a chunk that the encoder sees with it.")
    chunk_right_context: int = option(0, _FRAMES, "Frames after a chunk that the encoder sees, and a stream waits for.")


@dataclass(frozen=True, kw_only=True)
class ChunkTrainingOptions(ChunkOptions):
    """Speech: training on chunks."""

    chunk_jitter: int = option(0, _FRAMES, "Each training batch has chunks longer or shorter by up to so many frames.")
    twin_model: str | None = option(
        None, kinds.FOLDER, "A whole-utterance model whose upper layers the chunked encoder learns to match.",
        change=Change.PER_WORKER,
    )  # fmt: skip
    twin_weight: float = option(0.01, kinds.POSITIVE, "The weight of the summed squared differences from the twin.")

    def own_faults(self) -> Iterator[str]:
        if not self.chunk_frames:
            if flags := self.changed("chunk_left_context", "chunk_right_context", "chunk_jitter", "twin_model"):
                yield f"--chunk-frames is needed for {' and '.join(flags)}."
        elif self.chunk_jitter >= self.chunk_frames:
            yield "--chunk-jitter must be below --chunk-frames."

    def own_notes(self) -> Iterator[str]:
        if not self.twin_model:
            yield from self.without_effect("without --twin-model", "twin_weight")

    def chunk_faults(self, objective: str, normalization: str, stride: int) -> Iterator[str]:
        if not self.chunk_frames:
            return
        if objective not in ("ctc", "ctc-crf"):
            yield "--chunk-frames is for --objective ctc or ctc-crf."
        if normalization == "utterance":
            yield "--chunk-frames needs --feature-normalization global or none: a stream's own mean is not known yet."
        names = "chunk_frames", "chunk_left_context", "chunk_right_context", "chunk_jitter"
        if flags := self.changed(*(name for name in names if getattr(self, name) % stride)):
            yield f"{', '.join(flags)} must be a multiple of {stride}, the frames that make one of the encoder's."
