"""From recordings of any length to text, in order and in bounded memory."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from sockeye_like.config.transcribe import RecognitionOptions
from sockeye_like.data.speech.audio import Sound, Unreadable, resampled
from sockeye_like.data.speech.filterbank import Features, filterbank, hop_of
from sockeye_like.data.speech.pieces import pieces_of
from sockeye_like.data.speech.units import Units
from sockeye_like.errors import UserError
from sockeye_like.models.recognizers import Transducer, build_recognizer
from sockeye_like.results import Transcription, Word
from sockeye_like.tasks.speech.model_config import SpeechConfig
from sockeye_like.tasks.speech.recognition import Recognized, ctc_weight_for, recognize
from sockeye_like.weight_files import BEST_NAME, belonging_to_the_config, load_weights, params_name

logger = logging.getLogger(__name__)

_BATCHES_SORTED_TOGETHER = 8

#: A name for messages, and a way to open the sound
Source = tuple[str, AbstractContextManager[Sound]]


@dataclass
class _Pending:
    """A recording whose pieces are on their way."""

    has_times: bool
    words: list[Word] = field(default_factory=list)
    cost: float = 0.0
    fault: Unreadable | None = None

    def result(self) -> Transcription | Unreadable:
        text, words = " ".join(word.text for word in self.words), tuple(self.words) if self.has_times else None
        return self.fault or Transcription(text=text, score=self.cost, words=words)


@dataclass(frozen=True)
class _Piece:
    owner: _Pending
    start: float
    end: float
    features: Features


class Transcriber:
    def __init__(self, folder: Path, checkpoint: int | None, device: torch.device) -> None:
        self._config = config = SpeechConfig.read(folder)
        self._units = Units.read(folder, config.unit_kind)
        if len(self._units.vocabulary) != config.shape.classes:
            raise UserError(f"The vocabulary in {folder} does not have the size that its config states.")
        # Building a model draws its first weights; the caller's random stream is left alone.
        with torch.random.fork_rng(devices=[]):
            self.model = build_recognizer(config.shape).eval()
        path = folder / (BEST_NAME if checkpoint is None else params_name(checkpoint))
        with belonging_to_the_config(path):
            self.model.load_state_dict(load_weights(path))
        self.model.to(device)

    def check(self, options: RecognitionOptions) -> None:
        ctc_weight_for(self.model, options)

    def transcribe(
        self, sources: Iterable[Source], options: RecognitionOptions
    ) -> Iterator[Transcription | Unreadable]:
        """One result for each source. One that cannot be read gives its error, and the rest go on."""
        self.check(options)
        pieces, read = list[_Piece](), list[_Pending]()
        for name, opening in sources:
            pending = _Pending(has_times=self.model.ctc is not None or isinstance(self.model, Transducer))
            for piece in self._pieces(pending, name, opening, options):
                pieces.append(piece)
                if len(pieces) == options.batch_size * _BATCHES_SORTED_TOGETHER:
                    self._recognize(pieces, options)
                    yield from (one.result() for one in read)
                    pieces, read = [], []
            read.append(pending)
        self._recognize(pieces, options)
        yield from (one.result() for one in read)

    def _pieces(
        self, owner: _Pending, name: str, opening: AbstractContextManager[Sound], options: RecognitionOptions
    ) -> Iterator[_Piece]:
        rate, bins, has_frames = self._config.sample_rate, self._config.shape.bins, False
        most_seconds = options.max_piece_seconds or max(1.0, 1.25 * self._config.longest_seconds)
        try:
            with opening as sound:
                for start, samples in pieces_of(sound, most_seconds):
                    if len(features := filterbank(resampled(samples, sound.rate, rate), rate, bins)):
                        has_frames = True
                        yield _Piece(owner, start, start + len(samples) / sound.rate, features)
        except Unreadable as error:
            owner.fault = error
        if not (has_frames or owner.fault):
            logger.warning("%s is too short to hold a frame, so its text is empty.", name)

    def _recognize(self, pieces: list[_Piece], options: RecognitionOptions) -> None:
        for piece, found in zip(pieces, recognize(self.model, [one.features for one in pieces], options), strict=True):
            piece.owner.words += self._words(piece, found)
            piece.owner.cost -= found.log_probability
            piece.owner.has_times &= found.spans is not None

    def _words(self, piece: _Piece, found: Recognized) -> Iterator[Word]:
        rate, spans = self._config.sample_rate, found.spans or [(0, 0)] * len(found.labels)
        step = self._config.shape.options.frames_in_one * hop_of(rate) / rate
        for text, first, last in self._units.words(found.labels):
            start, end = piece.start + spans[first][0] * step, min(piece.end, piece.start + (spans[last][1] + 1) * step)
            yield Word(text=text, start=round(start, 3), end=round(end, 3))
