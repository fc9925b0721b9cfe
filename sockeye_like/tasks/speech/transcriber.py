"""From recordings of any length to text, in order and in bounded memory."""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.core.results import Transcription, Word
from sockeye_like.data.audio.filterbank import FRAMES_A_SECOND, Features, filterbank
from sockeye_like.data.audio.recording import Unreadable
from sockeye_like.data.audio.sound import Sound, resampled
from sockeye_like.data.audio.streaming import pieces_of
from sockeye_like.models.recognizers import Transducer
from sockeye_like.runtime.memory import explaining_out_of_memory
from sockeye_like.tasks.speech.ctc_decoder import version_of
from sockeye_like.tasks.speech.inference_options import RecognitionOptions
from sockeye_like.tasks.speech.model_folder import SpeechModel
from sockeye_like.tasks.speech.recognition import Recognition
from sockeye_like.tasks.speech.streaming import ChunkStream

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY = "Out of memory in decoding. Lower --batch-size, --beam-size or --max-piece-seconds."
_BATCHES_SORTED_TOGETHER = 8
#: Stored features have no loudness to cut them by.
_MOST_STORED_SECONDS = 300
_PARTIAL_RESULTS_A_SECOND = 10

#: A name for messages, and a way to open the sound or the stored features
Source = tuple[str, AbstractContextManager[Sound | Features]]


@dataclass
class Outcome:
    """Of one recording. It fills as the pieces are recognized."""

    has_times: bool
    #: CTC's log-probabilities in parts, where they were asked for
    posteriors: list[Tensor] | None
    words: list[Word] = field(default_factory=list)
    cost: float = 0.0
    problem: Unreadable | None = None

    def keep(self, posteriors: Tensor | None) -> None:
        if self.posteriors is not None and posteriors is not None:
            self.posteriors.append(posteriors.to("cpu", copy=True))

    @property
    def transcription(self) -> Transcription:
        text, words = " ".join(word.text for word in self.words), tuple(self.words) if self.has_times else None
        return Transcription(text=text, score=self.cost, words=words)


@dataclass(frozen=True)
class _Piece:
    owner: Outcome
    start: float
    end: float
    features: Features


class Transcriber:
    def __init__(self, folder: Path, checkpoint: int | None, device: torch.device) -> None:
        self.model = SpeechModel.read(folder, checkpoint)
        self.model.network.to(device)
        self._config = self.model.config
        # A lexicon is read once, however many calls use it.
        self._recognition = functools.lru_cache(1)(lambda options, *versions: Recognition(self.model, options))

    def recognition(self, options: RecognitionOptions, streams: bool = False) -> Recognition:
        """It refuses what this model cannot do."""
        if streams and not self._config.shape.options.chunk_frames:
            raise UserError("This model hears whole recordings, so it cannot stream. Train one with --chunk-frames.")
        if options.max_piece_seconds and (self._config.shape.options.chunk_frames or not self._config.sample_rate):
            raise UserError(
                "--max-piece-seconds is not for a model of chunks or of stored features, which cuts nothing."
            )
        return self._recognition(options, version_of(options.lm), version_of(options.lexicon))

    def check_input(self, is_audio: bool) -> None:
        if is_audio and not self._config.sample_rate:
            raise UserError(
                "This model was trained on stored features, so it cannot take audio. Compute the same features for "
                "the recordings, and give their Kaldi data folder."
            )
        if not is_audio and self._config.sample_rate:
            raise UserError("This model was trained on audio, so it cannot take stored features. Give it wav.scp.")

    def transcribe(
        self,
        sources: Iterable[Source],
        options: RecognitionOptions,
        keeps_posteriors: bool = False,
        show_partial: Callable[[str], None] | None = None,
    ) -> Iterator[Outcome]:
        """One for each source. One that cannot be read has its problem, and the rest go on."""
        recognition, network = self.recognition(options), self.model.network
        pieces, read = list[_Piece](), list[Outcome]()
        for name, opening in sources:
            outcome = Outcome(
                network.ctc is not None or isinstance(network, Transducer), [] if keeps_posteriors else None
            )
            for piece in self._read(outcome, name, opening, recognition, show_partial):
                pieces.append(piece)
                if len(pieces) == options.batch_size * _BATCHES_SORTED_TOGETHER:
                    self._recognize(pieces, recognition)
                    yield from read
                    pieces, read = [], []
            read.append(outcome)
            if not pieces:
                yield from read
                read = []
        self._recognize(pieces, recognition)
        yield from read

    def _read(
        self,
        owner: Outcome,
        name: str,
        opening: AbstractContextManager[Sound | Features],
        recognition: Recognition,
        show_partial: Callable[[str], None] | None,
    ) -> Iterator[_Piece]:
        """A chunked model needs no pieces: it is done with the recording once that is read."""
        has_frames = False
        try:
            with opening as content:
                self.check_input(isinstance(content, Sound))
                if not isinstance(content, Sound) and content.size and content.shape[1] != self._config.shape.bins:
                    raise Unreadable(
                        f"a frame has {content.shape[1]} values, but the model's have {self._config.shape.bins}"
                    )
                if self._config.shape.options.chunk_frames:
                    has_frames = self._stream(owner, content, recognition, show_partial)
                else:
                    for start, end, features in self._pieces(content, recognition.options):
                        if len(features):
                            has_frames = True
                            yield _Piece(owner, start, end, features)
        except Unreadable as error:
            owner.problem = error
        if not (has_frames or owner.problem):
            logger.warning("%s is too short to hold a frame, so its text is empty.", name)

    def _pieces(
        self, content: Sound | Features, options: RecognitionOptions
    ) -> Iterator[tuple[float, float, Features]]:
        rate, bins = self._config.sample_rate, self._config.shape.bins
        if isinstance(content, Sound) and rate:
            most_seconds = options.max_piece_seconds or max(1.0, 1.25 * self._config.longest_seconds)
            for start, samples in pieces_of(content, most_seconds):
                features = filterbank(resampled(samples, content.rate, rate), rate, bins)
                yield start, start + len(samples) / content.rate, features
        elif not isinstance(content, Sound):
            if len(content) > _MOST_STORED_SECONDS * FRAMES_A_SECOND:
                raise Unreadable(f"stored features may last {_MOST_STORED_SECONDS} seconds; cut them into segments")
            yield 0.0, len(content) / FRAMES_A_SECOND, content

    def _stream(
        self, owner: Outcome, content: Sound | Features, recognition: Recognition, show: Callable[[str], None] | None
    ) -> bool:
        rate, start = (content.rate, content.start) if isinstance(content, Sound) else (None, 0.0)
        stream = ChunkStream(self.model, recognition, rate, start, owner.keep)
        if isinstance(content, Sound):
            for block in content.blocks:
                parts = math.ceil(len(block) / content.rate * _PARTIAL_RESULTS_A_SECOND) if show else 1
                for part in np.array_split(block, parts):
                    stream.add_samples(part)
                    if show:
                        show(stream.text)
        elif len(content):
            stream.add_features(content)
        result = stream.finish()
        owner.words, owner.cost = list(result.words or ()), result.score
        return stream.frames > 0

    def _recognize(self, pieces: list[_Piece], recognition: Recognition) -> None:
        step = self._config.seconds_a_step
        with explaining_out_of_memory(lambda: _OUT_OF_MEMORY):
            results = recognition.of([one.features for one in pieces])
        for piece, found in zip(pieces, results, strict=True):
            for text, (first, last) in zip(found.words, found.spans or [(0, 0)] * len(found.words), strict=True):
                start, end = piece.start + first * step, min(piece.end, piece.start + (last + 1) * step)
                piece.owner.words.append(Word(text=text, start=round(start, 3), end=round(end, 3)))
            piece.owner.cost -= found.score
            piece.owner.has_times &= found.spans is not None
            piece.owner.keep(found.posteriors)
