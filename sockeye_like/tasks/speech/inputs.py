"""What users hand over to be transcribed."""

import contextlib
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import Any

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.filterbank import Features
from sockeye_like.data.audio.kaldi_matrices import stored_features
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.recording import Recording
from sockeye_like.data.audio.sound import open_recording, sound_of, sound_of_standard_input
from sockeye_like.tasks.speech.inference_options import TranscribeSettings
from sockeye_like.tasks.speech.transcriber import Source, Transcriber


class CommandInput:
    """The manifest, the audio files or the standard input of the transcribe command."""

    def __init__(self, config: TranscribeSettings, transcriber: Transcriber) -> None:
        self._manifest = _manifest(config.input, config.search.encoding, transcriber) if config.input else None
        self._pcm_rate = config.sample_rate or transcriber.model.config.sample_rate or 0
        self._is_piped = not (config.input or config.audio)
        files = [Recording(path, path) for path in config.audio or ["stdin"]]
        self.recordings = list(self._manifest.recordings(needs_text=False)) if self._manifest else files
        transcriber.check_input(is_audio=not any(one.matrix for one in self.recordings))

    @property
    def paths(self) -> list[str]:
        recordings = filter(os.path.isfile, {one.path for one in self.recordings})
        return [*(self._manifest.files if self._manifest else ()), *recordings]

    def sources(self) -> Iterable[Source]:
        if self._is_piped:
            return [("Standard input", contextlib.nullcontext(sound_of_standard_input(self._pcm_rate)))]
        return map(_opening, self.recordings)

    def place_of(self, recording: Recording) -> str:
        return f"{self._manifest.path}, line {recording.line}: " if self._manifest else ""


def given_sources(audio: Any, sample_rate: int | None, encoding: str, transcriber: Transcriber) -> Iterable[Source]:
    """From Python: a manifest's path, or a list of audio files and arrays."""
    if isinstance(audio, str | os.PathLike):
        return map(_opening, list(_manifest(os.fspath(audio), encoding, transcriber).recordings(needs_text=False)))
    if hasattr(audio, "shape"):
        raise UserError("Give a list of recordings, not one array. For one recording, write [samples].")
    transcriber.check_input(is_audio=True)
    return (_source(one, number, sample_rate) for number, one in enumerate(audio, 1))


def checked_rate(sample_rate: Any) -> int:
    if not isinstance(sample_rate, numbers.Real) or not 2000 <= float(sample_rate) <= 10**6:
        raise UserError(f"An array needs its sample_rate in Hz, such as sample_rate=16000, not {sample_rate!r}.")
    return round(float(sample_rate))


def _manifest(path: str, encoding: str, transcriber: Transcriber) -> Manifest:
    return Manifest(path, encoding, prefers_features=not transcriber.model.config.sample_rate)


def _source(audio: Any, number: int, sample_rate: int | None) -> Source:
    if isinstance(audio, str | os.PathLike):
        return _opening(Recording(os.fspath(audio), os.fspath(audio)))
    return f"Recording {number}", contextlib.nullcontext(sound_of(audio, checked_rate(sample_rate)))


def _opening(recording: Recording) -> Source:
    return recording.id, _open_matrix(recording) if recording.matrix else open_recording(recording)


@contextlib.contextmanager
def _open_matrix(recording: Recording) -> Iterator[Features]:
    yield stored_features(recording)
