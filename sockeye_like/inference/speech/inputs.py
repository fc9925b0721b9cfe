"""What users hand over to be transcribed."""

import contextlib
import dataclasses
import itertools
import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sockeye_like.audio.features import Features
from sockeye_like.audio.files import open_recording
from sockeye_like.audio.kaldi_matrices import stored_features
from sockeye_like.audio.recording import Recording
from sockeye_like.audio.sound import sound_of, sound_of_standard_input
from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.corpora import read_manifest
from sockeye_like.data.audio.corpora.folders import TRANSCRIPT_ENDINGS, media_files, transcript_beside, with_transcript
from sockeye_like.families.speech.search_options import RecognitionOptions
from sockeye_like.inference.options import TranscribeSettings
from sockeye_like.inference.speech.transcriber import AudioSource, Transcriber

_STDIN = "/dev/stdin"


class CommandInput:
    """The manifest, the audio files and folders, or the raw samples on standard input of the transcribe command."""

    def __init__(self, settings: TranscribeSettings, transcriber: Transcriber) -> None:
        self._pcm_rate = settings.sample_rate or transcriber.traits.sample_rate or 0
        self._is_raw = not (settings.input or settings.audio)
        if settings.input:
            self.recordings = _listed(settings.input, settings.search, transcriber)
        elif settings.audio:
            self.recordings = _named(settings.audio, settings.search)
        else:
            self.recordings = [Recording(_STDIN, "stdin")]
        transcriber.check_input(is_audio=not any(recording.matrix for recording in self.recordings))

    def sources(self) -> Iterable[AudioSource]:
        if self._is_raw:
            return [AudioSource("Standard input", contextlib.nullcontext(sound_of_standard_input(self._pcm_rate)))]
        return map(_opening, self.recordings)


def given_sources(
    audio: Any, sample_rate: int | None, transcripts: Any, options: RecognitionOptions, transcriber: Transcriber
) -> Iterable[AudioSource]:
    """The sources that a Python caller gives: a manifest's path, or a list of audio files and arrays."""
    if transcripts is not None:
        options = dataclasses.replace(options, align=False)
    if isinstance(audio, str | os.PathLike):
        sources: Iterable[AudioSource] = map(_opening, _listed(os.fspath(audio), options, transcriber))
    elif hasattr(audio, "shape"):
        raise UserError("Give a list of recordings, not one array. For one recording, write [samples].")
    else:
        transcriber.check_input(is_audio=True)
        sources = (_source(recording, number, sample_rate, options) for number, recording in enumerate(audio, 1))
    if transcripts is None:
        return sources
    sources, texts = list(sources), [] if isinstance(transcripts, str) else list(transcripts)
    if len(texts) != len(sources) or not all(isinstance(text, str) for text in texts):
        raise UserError(f"transcripts takes a list with a string for each of the {len(sources)} recordings.")
    return [source._replace(transcript=text) for source, text in zip(sources, texts, strict=True)]


def checked_rate(sample_rate: Any) -> int:
    if not isinstance(sample_rate, numbers.Real) or not 2000 <= float(sample_rate) <= 10**6:
        raise UserError(f"An array needs its sample_rate in Hz, such as sample_rate=16000, not {sample_rate!r}.")
    return round(float(sample_rate))


def _listed(path: str, options: RecognitionOptions, transcriber: Transcriber) -> list[Recording]:
    return read_manifest(path, options.encoding, options.align, not transcriber.traits.sample_rate, options.channel)


def _named(paths: Sequence[str], options: RecognitionOptions) -> list[Recording]:
    """The recordings that the command line names. For aligning, its text files are their transcripts."""
    texts = [path for path in paths if options.align and path.lower().endswith(TRANSCRIPT_ENDINGS)]
    files = [file for path in paths if path not in texts for file in _files_of(path)]
    if texts and len(texts) != len(files):
        raise UserError(f"--align: there are {len(texts)} transcripts for {len(files)} recordings.")
    return [_file(path, options, text) for path, text in itertools.zip_longest(files, texts)]


def _files_of(path: str) -> list[str]:
    return media_files(path) if os.path.isdir(path) else [_STDIN if path == "-" else path]


def _file(path: str, options: RecognitionOptions, transcript: str | None = None) -> Recording:
    transcript = transcript or (transcript_beside(path, options.source_lang) if options.align else None)
    return dataclasses.replace(with_transcript(path, path, transcript, options.encoding), channel=options.channel)


def _source(audio: Any, number: int, sample_rate: int | None, options: RecognitionOptions) -> AudioSource:
    if isinstance(audio, str | os.PathLike):
        return _opening(_file(os.fspath(audio), options))
    sound = sound_of(audio, checked_rate(sample_rate), options.channel)
    return AudioSource(f"Recording {number}", contextlib.nullcontext(sound))


def _opening(recording: Recording) -> AudioSource:
    opening = _open_matrix(recording) if recording.matrix else open_recording(recording)
    return AudioSource(recording.id, opening, recording.text, recording.language)


@contextlib.contextmanager
def _open_matrix(recording: Recording) -> Iterator[Features]:
    yield stored_features(recording)
