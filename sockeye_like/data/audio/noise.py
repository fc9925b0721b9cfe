"""Background noise to train with: generated, or read from a folder."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.corpora.folders import media_files
from sockeye_like.data.audio.files import open_recording
from sockeye_like.data.audio.recording import Recording
from sockeye_like.data.audio.sound import SILENT_PEAK, Samples, resampled
from sockeye_like.data.audio.streaming import pieces_of

_GENERATED_CLIPS, _GENERATED_SECONDS = 24, 4
#: Every worker holds them in memory.
_MOST_FILES, _SECONDS_IN_ALL = 300, 3000


def generated_noises(rate: int) -> list[Samples]:
    """White, pink and brown noise. Some is filtered at random, swells and fades, or has mains hum."""
    # RandomState's streams never change, and a resume depends on them.
    random, count, clips = np.random.RandomState(0), _GENERATED_SECONDS * rate, []
    hertz, times = np.fft.rfftfreq(count, 1 / rate), np.arange(count) / rate
    for number in range(_GENERATED_CLIPS):
        amplitudes = np.maximum(hertz, 50) ** -(0, 0.5, 1)[number % 3] * (hertz > 20)
        if number % 2:
            amplitudes *= 10 ** np.interp(np.log1p(hertz), np.linspace(4, 9, 8), random.uniform(-0.5, 0.5, 8))
        noise = np.fft.irfft(amplitudes * np.fft.rfft(random.standard_normal(count)), count)
        if number % 4 == 1:
            noise *= 10 ** np.interp(times, np.linspace(0, _GENERATED_SECONDS, 16), random.uniform(-0.5, 0.5, 16))
        if number % 8 == 3:
            mains = random.choice([50, 60])
            noise += noise.std() * sum(np.sin(2 * np.pi * mains * step * times) / step for step in range(1, 12))
        clips.append(_at_usual_level(noise))
    return clips


def noises_in(folder: str, rate: int) -> list[Samples]:
    """The beginnings of its files, or of an even sample of them."""
    paths, clips = media_files(folder), []
    paths = paths[:: -(-len(paths) // _MOST_FILES)]
    for path in paths:
        with open_recording(Recording(path)) as sound:
            _, samples = next(pieces_of(sound, _SECONDS_IN_ALL / len(paths)))
        if len(samples) >= sound.rate // 10 and samples.std() > SILENT_PEAK / 10:
            clips.append(_at_usual_level(resampled(samples, sound.rate, rate)))
    if not clips:
        raise UserError(f"--noise-folder: all of {folder} is silent, or shorter than a tenth of a second.")
    return clips


def digest_of_noises(clips: Sequence[Samples]) -> str:
    """By their lengths, since decoders round differently from release to release."""
    return f"{len(clips)} files with digest {hashlib.sha256(repr(list(map(len, clips))).encode()).hexdigest()[:16]}"


def excerpt(clips: Sequence[NDArray[Any]], place: float, length: int) -> NDArray[Any]:
    """Of samples or of frames. `place`, from 0 to 1, picks a clip and a start in it. The clip repeats as needed."""
    number, share = divmod(place * len(clips), 1)
    clip = clips[int(number)]
    return clip[(int(share * len(clip)) + np.arange(length)) % len(clip)]


def _at_usual_level(noise: NDArray[Any]) -> Samples:
    return np.asarray(0.05 * (noise - noise.mean()) / noise.std(), np.float32)
