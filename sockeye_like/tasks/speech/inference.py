"""A speech model as `load` hands it to Python callers."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from sockeye_like.config.decoding import EngineOptions
from sockeye_like.config.options import options_of
from sockeye_like.config.pretrained import LanguageOptions
from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError
from sockeye_like.core.results import Transcription
from sockeye_like.data.audio.sound import sound_of
from sockeye_like.tasks.spec import Inference
from sockeye_like.tasks.speech.inference_options import RecognitionOptions
from sockeye_like.tasks.speech.inputs import checked_rate, given_sources
from sockeye_like.tasks.speech.streaming import ChunkStream
from sockeye_like.tasks.speech.transcriber import Transcriber


class SpeechInference(Inference):
    advice = "This is a speech model. Use transcribe."

    def __init__(self, options: EngineOptions, device: torch.device) -> None:
        if options.lm:
            raise UserError("A speech model takes its lm in transcribe.")
        if flags := options.changed(*options_of(LanguageOptions)):
            raise UserError(f"This speech model takes no {' or '.join(flags)}.")
        other_type = options.dtype not in (None, "float32")
        if len(options.models) > 1 or options.changed("engine", "ensemble_mode") or other_type:
            raise UserError("A speech model runs alone, in float32, on the torch engine.")
        self._transcriber = Transcriber(Path(options.models[0]), next(iter(options.checkpoints), None), device)

    def transcriptions(
        self, audio: os.PathLike[str] | Iterable[Any], sample_rate: int | None, search: Mapping[str, Any]
    ) -> list[Transcription]:
        options, found = settings_from(RecognitionOptions, search), list[Transcription]()
        sources = given_sources(audio, sample_rate, options.encoding, self._transcriber)
        for outcome in self._transcriber.transcribe(sources, options):
            if outcome.problem:
                raise UserError(f"Recording {len(found) + 1}: {outcome.problem}.")
            found.append(outcome.transcription)
        return found

    def stream(self, sample_rate: int | None, search: Mapping[str, Any]) -> "_ArrayStream":
        model = self._transcriber.model
        recognition = self._transcriber.recognition(settings_from(RecognitionOptions, search), streams=True)
        self._transcriber.check_input(is_audio=True)
        rate = checked_rate(model.config.sample_rate if sample_rate is None else sample_rate)
        return _ArrayStream(ChunkStream(model, recognition, rate), rate, model.config.latency)


class _ArrayStream:
    def __init__(self, chunks: ChunkStream, sample_rate: int, latency: float) -> None:
        self._chunks, self.sample_rate, self.latency = chunks, sample_rate, latency
        self.finish = chunks.finish

    def feed(self, samples: Any) -> str:
        for block in sound_of(samples, self.sample_rate).blocks:
            self._chunks.add_samples(block)
        return self._chunks.text
