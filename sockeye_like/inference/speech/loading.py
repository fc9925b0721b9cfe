"""A speech model as `load` hands it to Python callers."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from sockeye_like.audio.loudness import Loudness
from sockeye_like.audio.sound import Mixer, blocks_of
from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError
from sockeye_like.core.results import Transcription
from sockeye_like.families.speech.recognizer import SpeechStream
from sockeye_like.families.speech.search_options import RecognitionOptions
from sockeye_like.inference.base import Inference
from sockeye_like.inference.options import EngineOptions
from sockeye_like.inference.speech.inputs import checked_rate, given_sources
from sockeye_like.inference.speech.transcriber import Transcriber


class SpeechInference(Inference):
    advice = "This is a speech model. Use transcribe."

    def __init__(self, options: EngineOptions, device: torch.device) -> None:
        if options.lm:
            raise UserError("A speech model takes its lm in transcribe.")
        if flags := options.changed("prompt", "system_prompt", "chat_template", "restrict_lexicon"):
            raise UserError(f"This speech model takes no {' or '.join(flags)}.")
        other_type = options.dtype not in (None, "float32")
        if len(options.models) > 1 or options.changed("engine", "ensemble_mode") or other_type:
            raise UserError("A speech model takes no ensemble, dtype or engine. For CTranslate2, export Whisper.")
        checkpoint = next(iter(options.checkpoints), None)
        self._transcriber = Transcriber(options.models[0], checkpoint, device, options.modify_model)
        self._defaults = dict(zip(("source_lang", "target_lang"), options.languages.directions[0], strict=True))
        self._transcriber.decoder(self._options({}))

    def module(self) -> torch.nn.Module:
        return self._transcriber.module()

    def transcriptions(
        self, audio: os.PathLike[str] | Iterable[Any], sample_rate: int | None, search: Mapping[str, Any]
    ) -> list[Transcription]:
        search, results = dict(search), list[Transcription]()
        transcripts = search.pop("transcripts", None)
        options = self._options(search if transcripts is None else search | {"align": True})
        sources = given_sources(audio, sample_rate, transcripts, options, self._transcriber)
        for outcome in self._transcriber.transcribe(sources, options):
            if outcome.problem:
                raise UserError(f"Recording {len(results) + 1}: {outcome.problem}.")
            results.append(outcome.transcription)
        return results

    def stream(self, sample_rate: int | None, search: Mapping[str, Any]) -> "_ArrayStream":
        options, traits = self._options(search), self._transcriber.traits
        if options.align:
            raise UserError("A stream cannot be aligned. Give the whole recording to transcriptions.")
        decoder = self._transcriber.decoder(options, streams=True)
        self._transcriber.check_input(is_audio=True)
        rate = checked_rate(traits.sample_rate if sample_rate is None else sample_rate)
        return _ArrayStream(decoder.stream(rate), rate, traits.latency or 0, options.channel)

    def _options(self, search: Mapping[str, Any]) -> RecognitionOptions:
        return settings_from(RecognitionOptions, {**self._defaults, **search})


class _ArrayStream:
    def __init__(self, stream: SpeechStream, sample_rate: int, latency: float, channel: int | None) -> None:
        self._stream, self.sample_rate, self.latency = stream, sample_rate, latency
        self._mixer, self._loudness = Mixer(channel, "an array", look_ahead=0), Loudness(sample_rate)

    def feed(self, samples: Any) -> str:
        for block in self._mixer.mix(blocks_of(samples)):
            self._stream.add_samples(self._loudness.add(block))
        return self._stream.text

    def finish(self) -> Transcription:
        result = self._stream.finish()
        return dataclasses.replace(result, words=tuple(self._loudness.spanning(result.words or ())))
