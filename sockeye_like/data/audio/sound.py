"""Reading audio as one channel of samples from -1 to 1."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.recording import Recording, Unreadable

try:
    import soundfile
    import soxr
except ImportError as missing:
    raise UserError(f"Speech needs the package {missing.name}: pip install 'sockeye-like[speech]'") from missing

Samples = NDArray[np.float32]

_BLOCK = 2**18
#: How far a segment may end past its file, as rounded times do
_SLACK_SECONDS = 0.1
_MOST_CHANNELS = 64


@dataclass(frozen=True)
class Sound:
    rate: int
    #: Where it begins in its file, in seconds
    start: float
    #: As the file's header tells
    seconds: float
    blocks: Iterator[Samples]


@contextlib.contextmanager
def open_recording(recording: Recording) -> Iterator[Sound]:
    path = recording.path
    if not os.path.isfile(path):
        raise Unreadable(f"there is no file {path}")
    try:
        with soundfile.SoundFile(os.fsencode(path)) as file:
            rate, seconds = file.samplerate, file.frames / file.samplerate
            if (last := recording.end or recording.start) > seconds + _SLACK_SECONDS:
                raise Unreadable(f"{path} lasts {seconds:.2f} seconds, so it has nothing at {last:g}")
            first, end = (
                file.frames if time is None else min(file.frames, round(time * rate))
                for time in (recording.start, recording.end)
            )
            if first:
                file.seek(first)
            yield Sound(rate, recording.start, (end - first) / rate, _blocks(file, end - first, path))
    except (soundfile.LibsndfileError, TypeError) as error:
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise Unreadable(f"{path} is damaged, or is not WAV, FLAC, MP3 or OGG ({cause})") from error


def sound_of(array: Any, rate: int) -> Sound:
    """`array` is (samples,) or (samples, channels), of floats from -1 to 1 or of 16-bit integers."""
    samples = np.asarray(array)
    samples = samples[:, None] if samples.ndim == 1 else samples
    if samples.ndim != 2 or not 0 < samples.shape[1] <= _MOST_CHANNELS:
        raise Unreadable(f"an array must be (samples,) or (samples, channels), not {samples.shape}")
    if samples.dtype.kind != "f" and samples.dtype != np.int16:
        raise Unreadable(f"an array must hold floats from -1 to 1 or int16, not {samples.dtype}")
    scale = 2**-15 if samples.dtype == np.int16 else 1
    blocks = (_mono(samples[start : start + _BLOCK] * scale, "an array") for start in range(0, len(samples), _BLOCK))
    return Sound(rate, 0.0, len(samples) / rate, blocks)


def sound_of_standard_input(rate: int) -> Sound:
    """Raw 16-bit samples, each block as soon as it has come. Ctrl-C ends them, as it ends a recording program."""

    def blocks() -> Iterator[Samples]:
        held, is_first = b"", True
        with contextlib.suppress(KeyboardInterrupt):
            while arrived := os.read(sys.stdin.fileno(), _BLOCK):
                if is_first and arrived.startswith((b"RIFF", b"fLaC", b"OggS")):
                    raise UserError("Standard input begins as an audio file does. Send raw samples, or name the file.")
                held, is_first = held + arrived, False
                if count := len(held) // 2:
                    yield np.frombuffer(held, "<i2", count) * np.float32(2**-15)
                held = held[2 * count :]

    return Sound(rate, 0.0, math.inf, blocks())


def resampler(rate: int, new_rate: int) -> Callable[[Samples, bool], Samples]:
    """For one sound in parts. It is told which is the last."""
    return soxr.ResampleStream(rate, new_rate, 1).resample_chunk if rate != new_rate else lambda samples, _: samples


def resampled(samples: Samples, rate: int, new_rate: int) -> Samples:
    return samples if rate == new_rate or not len(samples) else np.asarray(soxr.resample(samples, rate, new_rate))


def _blocks(file: Any, count: int, path: str) -> Iterator[Samples]:
    # The length in an MP3's header is only an estimate.
    while count > 0 and len(block := file.read(min(count, _BLOCK), "float32", always_2d=True)):
        count -= len(block)
        yield _mono(block, path)


def _mono(channels: NDArray[Any], name: str) -> Samples:
    if not np.isfinite(channels).all():
        raise Unreadable(f"{name} holds samples that are not finite")
    return np.asarray(channels.mean(1, dtype=np.float32))
