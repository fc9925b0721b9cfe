"""What users hand over to be transcribed, and the lines that they get back."""

import contextlib
import dataclasses
import json
import math
import numbers
import os
from collections.abc import Iterable
from typing import Any

from sockeye_like.config.transcribe import TranscribeConfig
from sockeye_like.data.speech.audio import open_recording, sound_of
from sockeye_like.data.speech.manifest import Recording, read_manifest
from sockeye_like.errors import UserError
from sockeye_like.results import Transcription
from sockeye_like.tasks.speech.transcriber import Source


def recordings_of(config: TranscribeConfig) -> list[Recording]:
    if config.input:
        return list(read_manifest(config.input, config.encoding, needs_text=False))
    return [Recording(path, path) for path in config.audio]


def sources_of(recordings: Iterable[Recording]) -> Iterable[Source]:
    return ((one.id, open_recording(one)) for one in recordings)


def given_sources(audio: Any, sample_rate: int | None, encoding: str) -> Iterable[Source]:
    """From Python: a manifest's path, or a list of audio files and arrays."""
    if isinstance(audio, str | os.PathLike):
        return sources_of(list(read_manifest(os.fspath(audio), encoding, needs_text=False)))
    if hasattr(audio, "shape"):
        raise UserError("Give a list of recordings, not one array. For one recording, write [samples].")
    return (_source(one, number, sample_rate) for number, one in enumerate(audio, 1))


def _source(audio: Any, number: int, sample_rate: int | None) -> Source:
    if isinstance(audio, str | os.PathLike):
        return os.fspath(audio), open_recording(Recording(os.fspath(audio)))
    if not isinstance(sample_rate, numbers.Real) or not 2000 <= float(sample_rate) <= 10**6:
        raise UserError(f"An array needs its sample_rate in Hz, such as sample_rate=16000, not {sample_rate!r}.")
    return f"Recording {number}", contextlib.nullcontext(sound_of(audio, int(sample_rate)))


def output_line(recording: Recording, result: Transcription | None, output_type: str) -> str:
    """None stands for a recording that could not be read."""
    if output_type == "text":
        return result.text if result else ""
    fields: dict[str, Any] = dataclasses.asdict(result) if result else {"text": "", "words": None}
    fields["score"] = result.score if result and math.isfinite(result.score) else None
    return json.dumps({"id": os.fsencode(recording.id).decode(errors="replace"), **fields}, ensure_ascii=False)
