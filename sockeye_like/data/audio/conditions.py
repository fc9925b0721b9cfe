"""Acoustic conditions to train in: a room, background noise, a microphone, a telephone line and a gain, in order."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sockeye_like.audio.features import mel, pieces_of
from sockeye_like.audio.files import open_recording
from sockeye_like.audio.recording import Recording
from sockeye_like.audio.sound import SILENT_PEAK, Samples, resampled
from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.corpora.folders import media_files
from sockeye_like.data.audio.options import ConditionOptions

_GENERATED_CLIPS, _GENERATED_SECONDS = 24, 4
#: The limits on --noise-folder, since every worker holds the noise in memory
_MOST_FILES, _SECONDS_IN_ALL = 300, 3000
#: Where a microphone's response is drawn: at even steps of the mel scale, up to 8 kHz
_MICROPHONE_MELS = np.linspace(0, mel(8000), 6)
#: How many random numbers make one recording's conditions
DRAWS = 10 + len(_MICROPHONE_MELS)
_ECHO_SECONDS = 0.6
_DECAY_SECONDS, _ECHO_DECIBELS, _STOP_BAND_DECIBELS = (0.15, 0.7), (-15, 3), (30, 110)
_TELEPHONE_BAND, _BAND_AT_8_KHZ, _SLOPE_HERTZ = (300, 3400), (0, 3750), 500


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
    """Reads the beginnings of a folder's files, or of an even sample of them."""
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
    """Identifies clips by their lengths, since the versions of a decoder round differently."""
    return f"{len(clips)} files with digest {hashlib.sha256(repr(list(map(len, clips))).encode()).hexdigest()[:16]}"


def excerpt(clips: Sequence[NDArray[Any]], place: float, length: int) -> NDArray[Any]:
    """Takes `length` samples or frames. `place`, from 0 to 1, picks a clip and a start, and the clip repeats."""
    number, share = divmod(place * len(clips), 1)
    clip = clips[int(number)]
    return clip[(int(share * len(clip)) + np.arange(length)) % len(clip)]


@dataclass(frozen=True)
class Conditions:
    """The conditions of one recording. Ratios are those of energies."""

    gain: float = 1.0
    #: Of the noise to the recording; 0 means none
    noise_ratio: float = 0.0
    noise_place: float = 0.0
    #: Of the reverberation to the direct sound, and the seconds in which it falls by 60 dB
    echo_ratio: float = 0.0
    decay_seconds: float = 1.0
    #: The lowest and the highest frequency that pass, and how many decibels others lose
    band: tuple[float, float] = (0, np.inf)
    stop_band_decibels: float = 0.0
    microphone_decibels: tuple[float, ...] = (0.0,) * len(_MICROPHONE_MELS)

    @classmethod
    def draw(cls, options: ConditionOptions, uniforms: Sequence[float]) -> "Conditions":
        gain, noisy, noise, place, echoing, echo, decay, narrow, band, stop, *microphone = uniforms
        return cls(
            gain=_ratio(options.gain_perturbation * (2 * gain - 1)),
            noise_ratio=_ratio(-_between(options.noise_snr, noise)) if noisy < options.noise_share else 0.0,
            noise_place=place,
            echo_ratio=_ratio(_between(_ECHO_DECIBELS, echo)) if echoing < options.reverberation_share else 0.0,
            decay_seconds=_between(_DECAY_SECONDS, decay),
            band=_TELEPHONE_BAND if band < 0.5 else _BAND_AT_8_KHZ,
            stop_band_decibels=_between(_STOP_BAND_DECIBELS, stop) if narrow < options.telephone_share else 0.0,
            microphone_decibels=tuple(options.microphone_perturbation * (2 * share - 1) for share in microphone),
        )

    def room(self, rate: int) -> NDArray[np.float64]:
        """The energy of the room's impulse response at `rate` steps a second. It sums to 1."""
        echo = _ratio(-60 / self.decay_seconds / rate) ** np.arange(round(_ECHO_SECONDS * rate))
        return np.concatenate(([1], self.echo_ratio * echo / echo.sum())) / (1 + self.echo_ratio)

    def line(self, hertz: NDArray[np.floating]) -> NDArray[np.float64]:
        """What is left of each frequency's energy, with the gain."""
        outside = np.maximum(self.band[0] - hertz, hertz - self.band[1]).clip(0, _SLOPE_HERTZ) / _SLOPE_HERTZ
        microphone = np.interp(mel(hertz), _MICROPHONE_MELS, self.microphone_decibels)
        return np.asarray(self.gain * 10 ** ((microphone - self.stop_band_decibels * outside**2) / 10))

    def applied(self, samples: Samples, rate: int, noises: Sequence[Samples], random: np.random.RandomState) -> Samples:
        """Applies them to samples. `FeatureConditions` approximates this on stored filterbanks."""
        count, size = len(samples), 1 << (len(samples) + rate).bit_length()
        if self.echo_ratio:
            room = self.room(rate)
            response = room**0.5 * np.concatenate(([1], random.standard_normal(len(room) - 1)))
            samples = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(response, size))[:count].astype(np.float32)
        if self.noise_ratio and (noise := excerpt(noises, self.noise_place, count)).any():
            samples = samples + noise * (self.noise_ratio * samples.var() / np.square(noise).mean()) ** 0.5
        if not (self.stop_band_decibels or any(self.microphone_decibels)):
            return np.asarray(samples * self.gain**0.5, np.float32)
        line = self.line(np.fft.rfftfreq(size, 1 / rate)) ** 0.5
        return np.asarray(np.fft.irfft(np.fft.rfft(samples, size) * line)[:count], np.float32)


def _at_usual_level(noise: NDArray[Any]) -> Samples:
    return np.asarray(0.05 * (noise - noise.mean()) / noise.std(), np.float32)


def _ratio(decibels: float) -> float:
    return float(10 ** (decibels / 10))


def _between(ends: tuple[float, float], share: float) -> float:
    return ends[0] + share * (ends[1] - ends[0])
