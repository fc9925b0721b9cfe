"""Acoustic conditions to train in: a room, background noise, a telephone line and a gain, in that order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sockeye_like.config.speech import ConditionOptions
from sockeye_like.data.audio.noise import excerpt
from sockeye_like.data.audio.sound import Samples

#: How many random numbers make one recording's conditions
DRAWS = 10
ECHO_SECONDS = 0.6

_DECAY_SECONDS, _ECHO_DECIBELS, _STOP_BAND_DECIBELS = (0.15, 0.7), (-15, 3), (30, 110)
_TELEPHONE_BAND, _BAND_AT_8_KHZ, _SLOPE_HERTZ = (300, 3400), (0, 3750), 500


@dataclass(frozen=True)
class Conditions:
    """Of one recording. Ratios are of energies."""

    gain: float = 1.0
    #: To the recording; 0 means none
    noise_ratio: float = 0.0
    noise_place: float = 0.0
    #: Of the reverberation to the direct sound, and the seconds in which it falls by 60 dB
    echo_ratio: float = 0.0
    decay_seconds: float = 1.0
    #: The lowest and the highest frequency that pass, and how many decibels others lose
    band: tuple[float, float] = (0, np.inf)
    stop_band_decibels: float = 0.0

    @classmethod
    def draw(cls, options: ConditionOptions, uniforms: Sequence[float]) -> "Conditions":
        gain, noisy, noise, place, echoing, echo, decay, narrow, band, stop = uniforms
        return cls(
            gain=_ratio(options.gain_perturbation * (2 * gain - 1)),
            noise_ratio=_ratio(-_between(options.noise_snr, noise)) if noisy < options.noise_share else 0.0,
            noise_place=place,
            echo_ratio=_ratio(_between(_ECHO_DECIBELS, echo)) if echoing < options.reverberation_share else 0.0,
            decay_seconds=_between(_DECAY_SECONDS, decay),
            band=_TELEPHONE_BAND if band < 0.5 else _BAND_AT_8_KHZ,
            stop_band_decibels=_between(_STOP_BAND_DECIBELS, stop) if narrow < options.telephone_share else 0.0,
        )

    def room(self, rate: int) -> NDArray[np.float64]:
        """The energy of the room's impulse response at `rate` steps a second. It sums to 1."""
        echo = _ratio(-60 / self.decay_seconds / rate) ** np.arange(round(ECHO_SECONDS * rate))
        return np.concatenate(([1], self.echo_ratio * echo / echo.sum())) / (1 + self.echo_ratio)

    def line(self, hertz: NDArray[np.floating]) -> NDArray[np.float64]:
        """What is left of each frequency's energy, with the gain."""
        outside = np.maximum(self.band[0] - hertz, hertz - self.band[1]).clip(0, _SLOPE_HERTZ) / _SLOPE_HERTZ
        return np.asarray(self.gain * 10 ** (-self.stop_band_decibels * outside**2 / 10))

    def applied(self, samples: Samples, rate: int, noises: Sequence[Samples], random: np.random.RandomState) -> Samples:
        """To samples. Our own models have them applied to their stored filterbanks, which approximates this."""
        count, size = len(samples), 1 << (len(samples) + rate).bit_length()
        if self.echo_ratio:
            room = self.room(rate)
            response = room**0.5 * np.concatenate(([1], random.standard_normal(len(room) - 1)))
            samples = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(response, size))[:count].astype(np.float32)
        if self.noise_ratio and (noise := excerpt(noises, self.noise_place, count)).any():
            samples = samples + noise * (self.noise_ratio * samples.var() / np.square(noise).mean()) ** 0.5
        if not self.stop_band_decibels:
            return np.asarray(samples * self.gain**0.5, np.float32)
        line = self.line(np.fft.rfftfreq(size, 1 / rate)) ** 0.5
        return np.asarray(np.fft.irfft(np.fft.rfft(samples, size) * line)[:count], np.float32)


def _ratio(decibels: float) -> float:
    return float(10 ** (decibels / 10))


def _between(ends: tuple[float, float], share: float) -> float:
    return ends[0] + share * (ends[1] - ends[0])
