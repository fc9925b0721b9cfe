"""Working on a long sound as it is read: cutting it where it is quietest, and computing its filterbanks."""

from collections.abc import Iterator

import numpy as np

from sockeye_like.data.audio.filterbank import Features, filterbank, hop_of
from sockeye_like.data.audio.sound import Samples, Sound, resampler

_PAUSE_SECONDS = 0.3


def pieces_of(sound: Sound, most_seconds: float) -> Iterator[tuple[float, Samples]]:
    """At least one piece, each with its start in seconds."""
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
    def __init__(self, rate: int, new_rate: int, bins: int) -> None:
        self._resampled = resampler(rate, new_rate)
        self._rate, self._bins, self._held = new_rate, bins, np.zeros(0, np.float32)

    def after(self, samples: Samples, is_last: bool = False) -> Features:
        held = np.concatenate((self._held, self._resampled(samples, is_last)))
        features = filterbank(held, self._rate, self._bins)
        self._held = held[len(features) * hop_of(self._rate) :]
        return features
