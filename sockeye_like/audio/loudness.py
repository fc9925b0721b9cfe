"""How loud a recording is from moment to moment, and so where its words and pauses lie."""

import array
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sockeye_like.audio.features import hop_of
from sockeye_like.audio.sound import SILENT_PEAK, Samples, resampled
from sockeye_like.core.results import Word

_Levels = NDArray[np.floating]

#: In steps of 10 ms: a pause is longer than the closure of a plosive, and a word reaches so far beyond its labels.
_PAUSE, _REACH, _SURROUNDINGS = 13, 80, 150
#: In decibels: a word's sound is above the noise, and not far below its own peak.
_ABOVE_NOISE, _BELOW_PEAK = 6, (10, 35)
_STEADY_DECIBELS, _DIGITAL_SILENCE = 5, -130
#: At a rate that keeps a voice's first harmonics: the samples of 40 ms, and the periods of 400 Hz to 60 Hz
_VOICE_RATE, _VOICE_FRAME, _VOICE_PERIODS = 4000, 160, slice(10, 67)
_LEAST_PERIODICITY = 0.5


class Loudness:
    """The energy in each step of 10 ms. It takes a recording in parts, and keeps four bytes a step."""

    def __init__(self, rate: int, start: float = 0.0) -> None:
        self._rate, self._hop, self._step, self._start = rate, hop_of(rate), hop_of(rate) / rate, start
        self._held, self._energies = np.zeros(0, np.float32), array.array("f")
        self._lowest, self._highest = np.float32(np.inf), np.float32(-np.inf)

    @classmethod
    def of(cls, samples: Samples, rate: int) -> "Loudness":
        loudness = cls(rate)
        loudness.add(samples)
        return loudness

    def add(self, samples: Samples) -> Samples:
        """Returns `samples`, so that it can be mapped over blocks on their way elsewhere."""
        self._lowest, self._highest = samples.min(initial=self._lowest), samples.max(initial=self._highest)
        held = np.concatenate((self._held, samples))
        frames, self._held = np.split(held, [len(held) - len(held) % self._hop])
        frames = frames.reshape(-1, self._hop)
        # Hum counts for less, and fricatives for more.
        self._energies.extend((frames[:, 1:] - np.float32(0.9) * frames[:, :-1]).var(1).tolist())
        self._held = self._held.copy()
        return samples

    def levels(self, width: int = 3) -> _Levels:
        """Each step's level in decibels, averaged over an odd `width` of steps."""
        energies = np.pad(np.asarray(self._energies or [0], np.float32), width // 2, "edge")
        return np.asarray(10 * np.log10(np.convolve(energies, np.full(width, 1 / width, np.float32), "valid") + 1e-14))

    def loud_steps(self) -> NDArray[np.bool_]:
        """Which steps stand out from the noise."""
        levels = self.levels(9)
        return levels >= _threshold(levels, levels.max())

    def is_steady(self) -> bool:
        """Silence, hiss and hum are steady, and speech never is."""
        return bool(self._highest - self._lowest < 2 * SILENT_PEAK or np.ptp(self.levels(9)) < _STEADY_DECIBELS)

    def speech_span(self) -> tuple[float, float]:
        """The seconds at which the quiet at the beginning ends, and that at the end begins."""
        loud = np.flatnonzero(self.loud_steps())
        return float(loud[0] * self._hop / self._rate), float((loud[-1] + 1) * self._hop / self._rate)

    def spanning(self, words: Sequence[Word]) -> list[Word]:
        """Widens words to the pause or the dip on either side, since a model marks only a moment of each."""
        if not words:
            return []
        levels = self.levels()
        times = np.array([(word.start, word.end) for word in words]).ravel()
        steps = np.maximum.accumulate(((times - self._start) / self._step).round().clip(0, len(levels)).astype(int))
        marks = steps.reshape(-1, 2).tolist()
        dips = [
            end + int(levels[end:start].argmin()) if end < start else end
            for (_, end), (start, _) in itertools.pairwise(marks)
        ]
        bounds = itertools.pairwise([0, *dips, len(levels)])
        spans = (_span(levels, marked, limits) for marked, limits in zip(marks, bounds, strict=True))
        return [
            dataclasses.replace(word, start=self._seconds(first), end=self._seconds(end))
            for word, (first, end) in zip(words, spans, strict=True)
        ]

    def _seconds(self, step: int) -> float:
        return round(self._start + step * self._step, 3)


def voiced_steps(samples: Samples, rate: int) -> NDArray[np.bool_]:
    """Which steps of 10 ms have a pitch, as vowels have, and breaths, clicks and hiss have not."""
    steps = np.arange(max(1, len(samples) // hop_of(rate)))
    low = np.pad(resampled(samples, rate, _VOICE_RATE), (_VOICE_FRAME // 2, _VOICE_FRAME))
    starts = (steps * (hop_of(rate) * _VOICE_RATE / rate)).astype(int)
    # Rumble resembles itself at any short delay, so the low frequencies are weakened.
    frames = np.lib.stride_tricks.sliding_window_view(low[1:] - 0.9 * low[:-1], _VOICE_FRAME)[starts]
    spectra = np.fft.rfft(frames - frames.mean(1, keepdims=True), 2 * _VOICE_FRAME)
    correlations = np.fft.irfft(np.square(np.abs(spectra)))[:, :_VOICE_FRAME] / np.arange(_VOICE_FRAME, 0, -1)
    return np.asarray(correlations[:, _VOICE_PERIODS].max(1) > _LEAST_PERIODICITY * correlations[:, 0])


def _threshold(surroundings: _Levels, peak: float) -> float:
    # Zeros that an editor has put in say nothing about the noise.
    noise = np.quantile(surroundings[surroundings >= min(peak, _DIGITAL_SILENCE)], 0.1)
    return float(np.clip(noise + _ABOVE_NOISE, peak - _BELOW_PEAK[1], peak - _BELOW_PEAK[0]))


def _span(levels: _Levels, marks: Sequence[int], limits: Sequence[int]) -> tuple[int, int]:
    first, end = marks
    least, most = max(limits[0], first - _REACH), min(limits[1], end + _REACH)
    if least == most:
        return first, end
    threshold = _threshold(levels[max(0, first - _SURROUNDINGS) : end + _SURROUNDINGS], levels[least:most].max())
    loud = least + np.flatnonzero(levels[least:most] >= threshold)
    sounds = np.split(loud, np.flatnonzero(np.diff(loud) > _PAUSE) + 1)
    # The word is the sounds that its marks touch, or else the nearest one.
    distances = [max(0, sound[0] - end, first - sound[-1]) for sound in sounds]
    nearest = [sound for sound, distance in zip(sounds, distances, strict=True) if distance == min(distances)]
    return int(nearest[0][0]), int(nearest[-1][-1]) + 1
