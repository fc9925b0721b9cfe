"""Log mel filterbanks as Kaldi computes them without dither, of a whole sound or as it is read."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sockeye_like.audio.sound import Samples, Sound, resampler

FRAMES_A_SECOND = 100
WINDOW_MILLISECONDS = 25
_PREEMPHASIS = 0.97
_LOWEST_HERTZ = 20
_PAUSE_SECONDS = 0.3


#: (frames, bins). Half precision halves a prepared corpus, and decoding rounds alike.
Features = NDArray[np.float16]


def mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)


def mel_edges(rate: int, bins: int) -> NDArray[np.float64]:
    """In mels. Triangle i rises from edge i, peaks at edge i + 1 and ends at edge i + 2."""
    return np.linspace(float(mel(_LOWEST_HERTZ)), float(mel(rate / 2)), bins + 2)


def mel_centers(rate: int, bins: int) -> NDArray[np.float64]:
    """The frequency of each triangle's peak, in hertz."""
    return np.asarray(700 * np.expm1(mel_edges(rate, bins)[1:-1] / 1127))


def emphasis(rate: int, bins: int) -> NDArray[np.float64]:
    """By how much preemphasis multiplies the energy in each bin."""
    return np.asarray(np.abs(1 - _PREEMPHASIS * np.exp(2j * np.pi * mel_centers(rate, bins) / rate)) ** 2)


def hop_of(rate: int) -> int:
    """The samples from one frame to the next."""
    return rate // FRAMES_A_SECOND


def filterbank(samples: NDArray[np.float32], rate: int, bins: int) -> Features:
    width = rate * WINDOW_MILLISECONDS // 1000
    if len(samples) < width:
        return np.zeros((0, bins), np.float16)
    frames = np.lib.stride_tricks.sliding_window_view(samples, width)[:: hop_of(rate)] * np.float64(2**15)
    frames -= frames.mean(1, keepdims=True)
    frames -= _PREEMPHASIS * np.concatenate((frames[:, :1], frames[:, :-1]), 1)
    size = 1 << (width - 1).bit_length()
    spectrum = np.fft.rfft(frames * np.hanning(width) ** 0.85, size)
    energies = (spectrum.real**2 + spectrum.imag**2) @ _triangles(rate, bins, size)
    return np.asarray(np.log(np.maximum(energies, np.finfo(np.float32).eps)), np.float16)


def pieces_of(sound: Sound, most_seconds: float) -> Iterator[tuple[float, Samples]]:
    """Cuts a sound in its pauses. There is at least one piece, and each comes with its start in seconds."""
    most, done = round(most_seconds * sound.rate), 0
    held = [np.zeros(0, np.float32)]
    for block in sound.blocks:
        held.append(block)
        while sum(map(len, held)) > most:
            samples = np.concatenate(held) if len(held) > 1 else held[0]
            cut = quietest(samples[:most], most // 4, round(_PAUSE_SECONDS * sound.rate))
            held = [samples[cut:]]
            yield sound.start + done / sound.rate, samples[:cut]
            done += cut
    yield sound.start + done / sound.rate, np.concatenate(held)


def quietest(samples: Samples, earliest: int, width: int) -> int:
    """The middle of the stretch of `width` samples that has the least energy."""
    energy = np.cumsum(np.square(samples[earliest:], dtype=np.float64))
    return earliest + int((energy[width:] - energy[:-width]).argmin()) + width // 2


class FeatureStream:
    """The filterbanks of a sound that arrives in parts."""

    def __init__(self, rate: int, new_rate: int, bins: int) -> None:
        self._resampled = resampler(rate, new_rate)
        self._rate, self._bins, self._held = new_rate, bins, np.zeros(0, np.float32)

    def add(self, samples: Samples, is_last: bool = False) -> Features:
        held = np.concatenate((self._held, self._resampled(samples, is_last)))
        features = filterbank(held, self._rate, self._bins)
        self._held = held[len(features) * hop_of(self._rate) :]
        return features


@functools.cache
def _triangles(rate: int, bins: int, size: int) -> NDArray[np.float64]:
    edges, mels = mel_edges(rate, bins), mel(np.fft.rfftfreq(size, 1 / rate))
    return np.asarray(np.maximum(0, 1 - np.abs(mels[:, None] - edges[1:-1]) / (edges[1] - edges[0])))
