"""Trained models for Python."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sockeye_like.config.decoding import EngineOptions, ScoringOptions, SearchOptions
from sockeye_like.config.reading import config_from
from sockeye_like.config.runtime import DeviceOptions
from sockeye_like.config.transcribe import RecognitionOptions
from sockeye_like.errors import UserError
from sockeye_like.results import Transcription, Translation

if TYPE_CHECKING:
    from sockeye_like.tasks.speech.streaming import ChunkStream
    from sockeye_like.tasks.speech.transcriber import Transcriber
    from sockeye_like.tasks.translation.translator import Translator

Folder = str | os.PathLike[str]


class Model:
    """What `load` returns. Several threads may use it at once.

    Keyword arguments are the flags of translate, score or transcribe, such as ``beam_size=1``.
    """

    def __init__(self, translator: Translator | None, transcriber: Transcriber | None) -> None:
        self._for_text, self._for_speech = translator, transcriber

    @property
    def _translator(self) -> Translator:
        if self._for_text is None:
            raise UserError("This is a speech model. Use transcribe.")
        return self._for_text

    @property
    def _transcriber(self) -> Transcriber:
        if self._for_speech is None:
            raise UserError("This is a text model. Use translate.")
        return self._for_speech

    def translate(
        self, lines: Iterable[str], *, target_prefixes: Iterable[str] | None = None, **search: Any
    ) -> list[str]:
        """One translation for each line, or from a language model the line continued."""
        if "nbest_size" in search:
            raise UserError("translate gives one translation a line. For several, use nbest(lines, size).")
        return [best.text for best, *_ in self.nbest(lines, 1, target_prefixes=target_prefixes, **search)]

    def nbest(
        self, lines: Iterable[str], size: int, *, target_prefixes: Iterable[str] | None = None, **search: Any
    ) -> list[list[Translation]]:
        """Up to `size` translations of each line, with their scores, best first."""
        from sockeye_like.tasks.translation.requests import Request, understood

        defaults = {"batch_size": 32, "nbest_size": size} | ({"beam_size": size} if size > 5 else {})
        texts = _texts(lines)
        pairs = _paired(texts, [""] * len(texts) if target_prefixes is None else target_prefixes, "target prefixes")
        requests = []
        for line, (text, prefix) in enumerate(pairs, 1):
            try:
                requests.append(understood(Request(text, line, target_prefix=prefix), self._translator.shape))
            except ValueError as error:
                raise UserError(f"Line {line}: {error}.") from error
        return self._translator.translate(requests, config_from(SearchOptions, defaults | search))

    def score(self, sources: Iterable[str], targets: Iterable[str] | None = None, **scoring: Any) -> list[float]:
        """The cost of each target, on the scale of `Translation.score`. A language model takes one list."""
        from sockeye_like.tasks.translation.scorer import row_of, score_rows

        translator = self._translator
        if translator.shape.has_source == (targets is None):
            raise UserError("A translation model scores sources and targets, and a language model one list of lines.")
        pairs = [("", line) for line in _texts(sources)] if targets is None else _paired(sources, targets, "targets")
        rows = [row_of(translator, *pair, line) for line, pair in enumerate(pairs, 1)]
        return [one.cost for one in score_rows(translator, rows, config_from(ScoringOptions, scoring))]

    def transcribe(self, audio: Folder | Iterable[Any], *, sample_rate: int | None = None, **search: Any) -> list[str]:
        """One text for each recording of a manifest, or of a list of audio files and arrays.

        An array is (samples,) or (samples, channels) at `sample_rate`, of floats from -1 to 1 or of int16.
        """
        return [one.text for one in self.transcriptions(audio, sample_rate=sample_rate, **search)]

    def transcriptions(
        self, audio: Folder | Iterable[Any], *, sample_rate: int | None = None, **search: Any
    ) -> list[Transcription]:
        """The same, with scores and word times."""
        transcriber, options, found = self._transcriber, config_from(RecognitionOptions, search), list[Transcription]()
        from sockeye_like.tasks.speech.inputs import given_sources

        for outcome in transcriber.transcribe(
            given_sources(audio, sample_rate, options.encoding, transcriber), options
        ):
            if outcome.fault:
                raise UserError(f"Recording {len(found) + 1}: {outcome.fault}.")
            found.append(outcome.transcription)
        return found

    def stream(self, *, sample_rate: int | None = None, **search: Any) -> Stream:
        """For one recording that is still coming in, at `sample_rate` or else at the model's own."""
        transcriber, model = self._transcriber, self._transcriber.model
        from sockeye_like.tasks.speech.inputs import checked_rate
        from sockeye_like.tasks.speech.streaming import ChunkStream

        recognition = transcriber.recognition(config_from(RecognitionOptions, search), streams=True)
        transcriber.check_input(is_audio=True)
        rate = checked_rate(model.config.sample_rate if sample_rate is None else sample_rate)
        return Stream(ChunkStream(model, recognition, rate), rate, model.config.latency)


class Stream:
    """What `Model.stream` returns. Each belongs to one thread at a time."""

    sample_rate: int
    #: The most seconds of further audio that a sample waits for before it is recognised
    latency: float

    def __init__(self, chunks: ChunkStream, sample_rate: int, latency: float) -> None:
        self._chunks = chunks
        self._result: Transcription | None = None
        self.sample_rate, self.latency = sample_rate, latency

    def feed(self, samples: Any) -> str:
        """Add an array as `Model.transcribe` takes them. Returns the text so far, whose last seconds may change."""
        from sockeye_like.data.speech.audio import sound_of

        if self._result:
            raise UserError("This stream is finished. Model.stream makes another.")
        for block in sound_of(samples, self.sample_rate).blocks:
            self._chunks.add_samples(block)
        return self._chunks.text

    def finish(self) -> Transcription:
        """Recognise the rest, and return the whole."""
        self._result = self._result or self._chunks.finish()
        return self._result


def load(
    path: Folder | Sequence[Folder],
    *,
    checkpoint: int | Sequence[int] | None = None,
    engine: str = "torch",
    dtype: str | None = None,
    ensemble_mode: str = "linear",
    lm: Folder | None = None,
    lm_weight: float | None = None,
    use_cpu: bool = False,
    device_id: int = 0,
) -> Model:
    """Load a model folder, ours or Sockeye's, once. Several folders make an ensemble.

    Without `checkpoint` the best one is used, and a GPU if there is one.
    """
    settings = {"models": path, "checkpoints": checkpoint, "engine": engine, "dtype": dtype}
    options = config_from(EngineOptions, settings | {"ensemble_mode": ensemble_mode, "lm": lm, "lm_weight": lm_weight})
    if not options.models:
        raise UserError("load needs a model folder.")
    from sockeye_like.config.model_file import task_of
    from sockeye_like.devices import choose_device

    device, folder = choose_device(DeviceOptions(use_cpu=use_cpu, device_id=device_id)), Path(options.models[0])
    if task_of(folder) != "speech":
        from sockeye_like.tasks.translation.opening import open_translator

        return Model(open_translator(options, device), None)
    if options.lm:
        raise UserError("A speech model takes its lm in transcribe.")
    if len(options.models) > 1 or options.changed("engine", "ensemble_mode") or dtype not in (None, "float32"):
        raise UserError("A speech model runs alone, in float32, on the torch engine.")
    from sockeye_like.tasks.speech.transcriber import Transcriber

    return Model(None, Transcriber(folder, next(iter(options.checkpoints), None), device))


def _texts(lines: Iterable[str]) -> list[str]:
    if isinstance(lines, str):
        raise UserError("Give a list of lines, not one string. For one sentence, write [sentence].")
    texts = list(lines)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise UserError(f"Line {number} is {text!r}, not a string.")
    return [text.replace("\ufeff", "") for text in texts]


def _paired(lines: Iterable[str], others: Iterable[str], name: str) -> list[tuple[str, str]]:
    first, second = _texts(lines), _texts(others)
    if len(first) != len(second):
        raise UserError(f"There are {len(first)} lines but {len(second)} {name}. They must match one for one.")
    return list(zip(first, second, strict=True))
