"""From recordings of any length to text, in order and in bounded memory."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sockeye_like.audio.features import FRAMES_A_SECOND, Features, pieces_of
from sockeye_like.audio.loudness import Loudness
from sockeye_like.audio.recording import Unreadable
from sockeye_like.audio.sound import Samples, Sound, resampled
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import ModifyModel
from sockeye_like.core.results import Transcription, Word
from sockeye_like.device.memory import explaining_out_of_memory
from sockeye_like.families.family import LoadOptions
from sockeye_like.families.speech.ctc import version_of
from sockeye_like.families.speech.recognizer import SpeechDecoder, SpeechHypothesis
from sockeye_like.families.speech.search_options import RecognitionOptions
from sockeye_like.families.table import speech_family
from sockeye_like.inference.base import NO_TORCH_MODULE
from sockeye_like.inference.speech.aligner import Aligner
from sockeye_like.inference.speech.skipped_speech import joined_texts, with_skipped_speech
from sockeye_like.storage.model_dir import ModelDir

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY = "Out of memory in decoding. Lower --batch-size, --beam-size or --max-piece-seconds."
_BATCHES_SORTED_TOGETHER = 8
#: Stored features have no loudness to cut them by.
_MOST_STORED_SECONDS = 300
_PARTIAL_RESULTS_A_SECOND = 10


class AudioSource(NamedTuple):
    #: For messages
    name: str
    opening: AbstractContextManager[Sound | Features]
    #: For aligning
    transcript: str = ""
    #: As a manifest names it
    language: str = ""


@dataclass
class Outcome:
    """The result for one recording. It fills as the pieces are recognized."""

    name: str
    #: None where the model gives no times
    words: list[Word] | None
    #: CTC's log-probabilities in parts, where they were asked for
    posteriors: list[Tensor] | None
    aligner: Aligner | None
    texts: list[str] = field(default_factory=list)
    cost: float = 0.0
    problem: Unreadable | None = None
    loudness: Loudness | None = None
    warnings: list[str] = field(default_factory=list)
    #: The language of its first words, where the model tells it
    language: str | None = None

    def keep(self, posteriors: Tensor | None, start: float) -> None:
        if self.posteriors is not None and posteriors is not None:
            self.posteriors.append(posteriors.to("cpu", copy=True))
        if self.aligner and posteriors is not None:
            self.aligner.add(posteriors, start)

    def add(self, hypothesis: SpeechHypothesis, start: float, end: float) -> None:
        """Adds the next piece, which lies between the seconds `start` and `end`."""
        self.texts.append(hypothesis.text)
        self.cost -= hypothesis.score
        self.language = self.language or hypothesis.language
        self.keep(hypothesis.posteriors, start)
        if hypothesis.warning:
            self.warnings.append(f"from {start:.1f} s to {end:.1f} s {hypothesis.warning}")
        if hypothesis.words is None or self.words is None:
            self.words = None
            return
        for word in hypothesis.words:
            first, last = (round(min(end, start + time), 3) for time in (word.start, word.end))
            self.words.append(dataclasses.replace(word, start=first, end=last))

    def finished(self) -> "Outcome":
        for warning in dict.fromkeys(self.warnings):
            logger.warning("%s %s.", self.name, warning)
        if self.aligner and not self.problem:
            try:
                self.words, self.cost = self.aligner.finish()
                self.texts = [" ".join(self.aligner.words)]
            except Unreadable as error:
                self.problem = error
        if self.words and self.loudness:
            self.words = self.loudness.spanning(self.words)
        return self

    @property
    def transcription(self) -> Transcription:
        words = None if self.words is None else tuple(self.words)
        return Transcription(text=joined_texts(self.texts), score=self.cost, words=words, language=self.language)


class _Piece(NamedTuple):
    outcome: Outcome
    start: float
    end: float
    #: What the model takes, and the samples at its rate. Stored features come without any.
    content: NDArray[Any]
    samples: Samples | None
    #: The language that the model is told
    language: str | None = None


class Transcriber:
    def __init__(
        self, name: str, checkpoint: int | None, device: torch.device, modify_model: ModifyModel | None = None
    ) -> None:
        source = ModelDir.open(name)
        family = speech_family(source)(source, LoadOptions(checkpoint=checkpoint, modify_model=modify_model))
        self._model = family.load()
        if modify_model:
            family.modify(self.module())
        self._model.move_to(device)
        self.traits = self._model.traits
        # A lexicon is read once, however many calls use it.
        self._cached_decoder = functools.lru_cache(1)(lambda options, *versions: self._model.decoder(options))

    def module(self) -> torch.nn.Module:
        if self._model.model is None:
            raise UserError(NO_TORCH_MODULE)
        return self._model.model

    def decoder(self, options: RecognitionOptions, streams: bool = False) -> SpeechDecoder:
        """The decoder for these options. It refuses what this model cannot do."""
        if streams and self.traits.latency is None:
            raise UserError("This model hears whole recordings, so it cannot stream. Train one with --chunk-frames.")
        if options.max_piece_seconds and (self.traits.latency or not self.traits.sample_rate):
            raise UserError(
                "--max-piece-seconds is not for a model of chunks or of stored features, which cuts nothing."
            )
        self._model.check_target(options)
        if options.align and self.traits.target_lang:
            raise UserError("--align needs a model that transcribes, and this one translates.")
        if options.align and not self.traits.ctc_units:
            raise UserError("--align needs a model that was trained with CTC, such as wav2vec2, and this one was not.")
        if options.align:
            # Only the posteriors are needed.
            options = dataclasses.replace(options, beam_size=1, ctc_weight=1.0)
        return self._cached_decoder(options, version_of(options.lm), version_of(options.lexicon))

    def check_input(self, is_audio: bool) -> None:
        if is_audio and not self.traits.sample_rate:
            raise UserError(
                "This model was trained on stored features, so it cannot take audio. Compute the same features for "
                "the recordings, and give their Kaldi data folder."
            )
        if not is_audio and self.traits.sample_rate:
            raise UserError("This model was trained on audio, so it cannot take stored features. Give it wav.scp.")

    def transcribe(
        self,
        sources: Iterable[AudioSource],
        options: RecognitionOptions,
        keeps_posteriors: bool = False,
        show_partial: Callable[[str], None] | None = None,
        at_each_step: Callable[[], None] = lambda: None,
    ) -> Iterator[Outcome]:
        """Yields an outcome for each source. One that cannot be read has its problem, and the rest go on.

        `at_each_step` is called often, and may raise to end all work.
        """
        self.decoder(options)
        traits, pieces, read = self.traits, list[_Piece](), list[Outcome]()
        for source in sources:
            aligner = None
            if options.align and traits.ctc_units:
                aligner = Aligner(source.name, source.transcript, traits.ctc_units, traits.seconds_a_step)
            outcome = Outcome(source.name, [] if traits.has_times else None, [] if keeps_posteriors else None, aligner)
            language = options.source_lang or (self._model.choice_of(source.language) if source.language else None)
            for piece in self._read(outcome, source, options, show_partial, at_each_step):
                pieces.append(piece._replace(language=language))
                if len(pieces) == options.batch_size * _BATCHES_SORTED_TOGETHER:
                    self._recognize(pieces, options, at_each_step)
                    yield from map(Outcome.finished, read)
                    pieces, read = [], []
            read.append(outcome)
            if not pieces:
                yield from map(Outcome.finished, read)
                read = []
        self._recognize(pieces, options, at_each_step)
        yield from map(Outcome.finished, read)

    def _recognize(self, pieces: list[_Piece], options: RecognitionOptions, at_each_step: Callable[[], None]) -> None:
        for language in dict.fromkeys(piece.language for piece in pieces):
            own = [piece for piece in pieces if piece.language == language]
            self._decode(own, dataclasses.replace(options, source_lang=language), at_each_step)

    def _decode(self, pieces: list[_Piece], options: RecognitionOptions, at_each_step: Callable[[], None]) -> None:
        decoder, translates = self.decoder(options), bool(options.target_lang or self.traits.target_lang)

        def decode(sounds: list[Samples]) -> list[SpeechHypothesis]:
            return decoder.decode(list(map(self._model.input_of, sounds)), at_each_step)

        with explaining_out_of_memory(lambda: _OUT_OF_MEMORY):
            results = decoder.decode([piece.content for piece in pieces], at_each_step)
            if self.traits.sample_rate and not options.align:
                sounds = [piece.samples for piece in pieces if piece.samples is not None]
                results = with_skipped_speech(sounds, results, self.traits.sample_rate, decode, translates)
        for piece, result in zip(pieces, results, strict=True):
            piece.outcome.add(result, piece.start, piece.end)

    def _read(
        self,
        outcome: Outcome,
        source: AudioSource,
        options: RecognitionOptions,
        show_partial: Callable[[str], None] | None,
        at_each_step: Callable[[], None],
    ) -> Iterator[_Piece]:
        """Yields a source's pieces. A chunked model needs none, since it decodes the recording as it is read."""
        has_frames, warnings = False, list[str]()
        try:
            with source.opening as content:
                self.check_input(isinstance(content, Sound))
                if isinstance(content, Sound):
                    outcome.loudness, warnings = Loudness(content.rate, content.start), content.warnings
                    content = dataclasses.replace(content, blocks=map(outcome.loudness.add, content.blocks))
                elif content.size and content.shape[1] != self.traits.bins:
                    raise Unreadable(f"a frame has {content.shape[1]} values, but the model's have {self.traits.bins}")
                if self.traits.latency:
                    has_frames = self._stream(outcome, content, options, show_partial, at_each_step)
                else:
                    for piece in self._pieces(outcome, content, options):
                        at_each_step()
                        if len(piece.content):
                            has_frames = True
                            yield piece
        except Unreadable as error:
            outcome.problem = error
        else:
            outcome.warnings += warnings if has_frames else ["is too short to hold a frame, so its text is empty"]

    def _pieces(self, outcome: Outcome, content: Sound | Features, options: RecognitionOptions) -> Iterator[_Piece]:
        if isinstance(content, Sound):
            for start, samples in pieces_of(content, options.max_piece_seconds or self.traits.piece_seconds):
                at_its_rate = resampled(samples, content.rate, self.traits.sample_rate or content.rate)
                end = start + len(samples) / content.rate
                yield _Piece(outcome, start, end, self._model.input_of(at_its_rate), at_its_rate)
        elif len(content) > _MOST_STORED_SECONDS * FRAMES_A_SECOND:
            raise Unreadable(f"stored features may last {_MOST_STORED_SECONDS} seconds; cut them into segments")
        else:
            yield _Piece(outcome, 0.0, len(content) / FRAMES_A_SECOND, content, None)

    def _stream(
        self,
        outcome: Outcome,
        content: Sound | Features,
        options: RecognitionOptions,
        show: Callable[[str], None] | None,
        at_each_step: Callable[[], None],
    ) -> bool:
        rate, start = (content.rate, content.start) if isinstance(content, Sound) else (None, 0.0)
        stream = self.decoder(options).stream(rate, start, outcome.keep)
        if isinstance(content, Sound):
            for block in content.blocks:
                at_each_step()
                parts = math.ceil(len(block) / content.rate * _PARTIAL_RESULTS_A_SECOND) if show else 1
                for part in np.array_split(block, parts):
                    stream.add_samples(part)
                    if show:
                        show(stream.text)
        elif len(content):
            stream.add_features(content)
        result = stream.finish()
        outcome.texts, outcome.words, outcome.cost = [result.text], list(result.words or ()), result.score
        return stream.frames > 0
