"""Cutting a long sound where it is quietest, as it is read."""

from collections.abc import Iterator

import numpy as np

from sockeye_like.data.speech.audio import Samples, Sound

_PAUSE_SECONDS = 0.3


def pieces_of(sound: Sound, most_seconds: float) -> Iterator[tuple[float, Samples]]:
    """At least one piece, each with its start in seconds."""
    most, done = round(most_seconds * sound.rate), 0
    held = np.zeros(0, np.float32)
    for block in sound.blocks:
        held = np.concatenate((held, block))
        while len(held) > most:
            cut = _quietest(held[:most], most // 4, round(_PAUSE_SECONDS * sound.rate))
            yield sound.start + done / sound.rate, held[:cut]
            held, done = held[cut:], done + cut
    yield sound.start + done / sound.rate, held


def _quietest(samples: Samples, earliest: int, width: int) -> int:
    """The middle of the stretch of `width` samples that has the least energy."""
    energy = np.cumsum(np.square(samples[earliest:], dtype=np.float64))
    return earliest + int((energy[width:] - energy[:-width]).argmin()) + width // 2
