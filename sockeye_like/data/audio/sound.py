"""Sound as blocks of one channel's samples from -1 to 1: mixing channels, checking the level, and resampling."""

import contextlib
import math
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.errors import UserError
from sockeye_like.core.extras import import_extra
from sockeye_like.data.audio.recording import MOST_CHANNELS, Unreadable

soxr = import_extra("soxr", "speech", "Speech")

Samples = NDArray[np.float32]

BLOCK = 2**18
#: -80 dB, or three steps of a 16-bit sample
SILENT_PEAK = 1e-4
#: Lossy codecs and mixing overshoot 1 a little.
_LOUDEST_PEAK = 4
#: It is above the scale of 32-bit integers, and energies below it cannot overflow float32.
_LARGEST_SAMPLE = 2**40
#: Unrelated channels keep one part in as many as there are, so this is far less.
_CANCELLED_SHARE = 0.01


@dataclass(frozen=True)
class Sound:
    rate: int
    #: Where it begins in its file, in seconds
    start: float
    blocks: Iterator[Samples]
    #: What is wrong with it, each as the rest of a sentence about it. They are known once the blocks are read.
    cautions: list[str] = field(default_factory=list)

    def samples(self, most_seconds: float = math.inf) -> Samples | None:
        """All of them, or None as soon as they last longer."""
        blocks, count = [np.zeros(0, np.float32)], 0
        for block in self.blocks:
            blocks.append(block)
            if (count := count + len(block)) / self.rate > most_seconds:
                return None
        return np.concatenate(blocks)


def mixed(blocks: Iterable[NDArray[Any]], channel: int | None, name: str, cautions: list[str]) -> Iterator[Samples]:
    """From blocks of (samples, channels) to one `channel`, or to their mean."""
    peak, energy, energy_apart, is_empty = 0.0, 0.0, 0.0, True
    for block in blocks:
        if channel is not None:
            if channel >= block.shape[1]:
                raise Unreadable(f"{name} has no channel {channel}: it has {block.shape[1]}, and the first is 0")
            block = block[:, channel : channel + 1]
        if not float(np.abs(block).max(initial=0)) < _LARGEST_SAMPLE:
            raise Unreadable(f"{name} holds samples that are not finite, or too large to be sound")
        if len(samples := np.asarray(block.mean(1, dtype=np.float32))):
            peak, is_empty = max(peak, float(np.abs(samples).max())), False
            if block.shape[1] > 1:
                energy += np.square(samples, dtype=np.float64).sum()
                energy_apart += np.square(block, dtype=np.float64).sum() / block.shape[1] ** 2
            yield samples
    if energy < _CANCELLED_SHARE * energy_apart:
        cautions.append("has channels that cancel each other out. Choose one with --channel")
    elif peak < SILENT_PEAK and not is_empty:
        cautions.append("is silent")
    elif peak > _LOUDEST_PEAK:
        cautions.append("has samples far outside -1 to 1. Divide those on the scale of 16-bit integers by 32768")


def sound_of(array: Any, rate: int, channel: int | None = None) -> Sound:
    """`array` is (samples,) or (samples, channels), of floats from -1 to 1 or of 16-bit integers."""
    samples, cautions = np.asarray(array), list[str]()
    samples = samples[:, None] if samples.ndim == 1 else samples
    if samples.ndim != 2 or not 0 < samples.shape[1] <= MOST_CHANNELS:
        raise Unreadable(f"an array must be (samples,) or (samples, channels), not {samples.shape}")
    if samples.dtype.kind != "f" and samples.dtype != np.int16:
        raise Unreadable(f"an array must hold floats from -1 to 1 or int16, not {samples.dtype}")
    scale = 2**-15 if samples.dtype == np.int16 else 1
    blocks = (samples[start : start + BLOCK] * scale for start in range(0, len(samples), BLOCK))
    return Sound(rate, 0.0, mixed(blocks, channel, "an array", cautions), cautions)


def sound_of_standard_input(rate: int) -> Sound:
    """Raw 16-bit samples, each block as soon as it has come. Ctrl-C ends them, as it ends a recording program."""

    def blocks() -> Iterator[Samples]:
        held, is_first = b"", True
        with _ending_at_ctrl_c(sys.stdin.fileno()):
            while arrived := os.read(sys.stdin.fileno(), BLOCK):
                if is_first and arrived.startswith((b"RIFF", b"fLaC", b"OggS")):
                    raise UserError("Standard input begins as an audio file does. Send raw samples, or name it as -.")
                held, is_first = held + arrived, False
                if count := len(held) // 2:
                    yield np.frombuffer(held, "<i2", count)[:, None] * np.float32(2**-15)
                held = held[2 * count :]

    cautions: list[str] = []
    return Sound(rate, 0.0, mixed(blocks(), None, "standard input", cautions), cautions)


@contextlib.contextmanager
def _ending_at_ctrl_c(descriptor: int) -> Iterator[None]:
    """Ctrl-C may come while the reader is busy with earlier blocks, so it raises nothing. A second one does."""

    def end(*_: object) -> None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
        signal.signal(signal.SIGINT, usual)

    usual = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, end if callable(usual) else usual)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def resampler(rate: int, new_rate: int, channels: int = 1) -> Callable[[Samples, bool], Samples]:
    """For one sound in parts. It is told which is the last."""
    if rate == new_rate:
        return lambda samples, _: samples
    stream = soxr.ResampleStream(rate, new_rate, channels)
    return lambda samples, is_last: np.asarray(stream.resample_chunk(samples, is_last))


def resampled(samples: Samples, rate: float, new_rate: float) -> Samples:
    return samples if rate == new_rate or not len(samples) else np.asarray(soxr.resample(samples, rate, new_rate))
