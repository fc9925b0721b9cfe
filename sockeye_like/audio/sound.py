"""Sound as blocks of one channel's samples from -1 to 1: mixing, scaling and resampling it."""

import collections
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

from sockeye_like.audio.recording import MOST_CHANNELS, Unreadable
from sockeye_like.core.errors import UserError
from sockeye_like.core.extras import import_extra

soxr = import_extra("soxr", "speech", "Speech")

Samples = NDArray[np.float32]

#: The most samples in a block
BLOCK = 2**18
#: -80 dB, or three steps of a 16-bit sample
SILENT_PEAK = 1e-4
#: Lossy codecs and mixing overshoot 1 a little.
_LOUDEST_LEVEL = 4
#: A sound that is scaled gets at least this peak, by a power of two that float32 can hold.
_QUIETEST_PEAK, _LEAST_EXPONENT = 2**-7, -100
#: Faint sound is this much louder in some frames of so many samples than in others, and has so many distinct sizes.
_LEAST_VARIATION, _FRAME, _LEAST_STEPS = 3, 512, 32
#: How many samples may wait until their scale is known: two minutes at 16 kHz
_LOOK_AHEAD = 2**21
#: This is above the scale of 32-bit integers, and the energies of smaller samples cannot overflow float32.
_LARGEST_SAMPLE = 2**40
#: Channels cancel where their mean has under this share of the energy that unrelated ones would give it.
_CANCELLED_SHARE, _REMEMBERED_SAMPLES = 0.1, 2**15


@dataclass(frozen=True)
class Sound:
    rate: int
    #: Where it begins in its file, in seconds
    start: float
    blocks: Iterator[Samples]
    #: What is wrong with it, each as the rest of a sentence about it. They are known once the blocks are read.
    warnings: list[str] = field(default_factory=list)

    def samples(self, most_seconds: float = math.inf) -> Samples | None:
        """Reads all samples. Returns None as soon as they last longer than `most_seconds`."""
        blocks, count = [np.zeros(0, np.float32)], 0
        for block in self.blocks:
            blocks.append(block)
            if (count := count + len(block)) / self.rate > most_seconds:
                return None
        return np.concatenate(blocks)


class Mixer:
    """Turns one sound's (samples, channels) blocks into one `channel`, or into their mean, between -1 and 1."""

    def __init__(self, channel: int | None, name: str, look_ahead: int) -> None:
        self._channel, self._name, self._look_ahead, self._scale = channel, name, look_ahead, _Scale()
        self._is_empty = True
        #: Of the last seconds: the energy of the mean, and what it would be if the channels were unrelated
        self._energies = np.zeros(2)

    @property
    def is_silent(self) -> bool:
        return self._scale.peak < SILENT_PEAK and not (self._is_empty or self._scale.is_faint)

    def mix(self, blocks: Iterable[NDArray[Any]]) -> Iterator[Samples]:
        """Takes the next blocks. While the level is unusual, up to `look_ahead` samples wait for what follows."""
        scale, held, count = self._scale, collections.deque[Samples](), 0
        for samples in filter(len, map(self._one_channel, blocks)):
            scale.see(samples)
            held.append(samples)
            count, self._is_empty = count + len(samples), False
            is_usual = SILENT_PEAK <= scale.peak <= _LOUDEST_LEVEL
            while held and (is_usual or count > self._look_ahead):
                count -= len(held[0])
                yield held.popleft() * np.float32(scale.gain)
        yield from (samples * np.float32(scale.gain) for samples in held)

    def _one_channel(self, block: NDArray[Any]) -> Samples:
        if (channel := self._channel) is not None:
            if channel >= block.shape[1]:
                raise Unreadable(f"{self._name} has no channel {channel}: it has {block.shape[1]}, and the first is 0")
            block = block[:, channel : channel + 1]
        if not float(np.abs(block).max(initial=0)) < _LARGEST_SAMPLE:
            raise Unreadable(f"{self._name} holds samples that are not finite, or too large to be sound")
        samples: Samples = block.mean(1, dtype=np.float32)
        if block.shape[1] == 1:
            return samples
        energies = np.square(block, dtype=np.float64).sum(0)
        self._energies *= math.exp(-len(block) / _REMEMBERED_SAMPLES)
        self._energies += np.square(samples, dtype=np.float64).sum(), energies.sum() / block.shape[1] ** 2
        if self._energies[0] >= _CANCELLED_SHARE * self._energies[1]:
            return samples
        # A miswired cable inverts a channel. The first keeps its sign, so that blocks fit together.
        signs = np.where(block[:, energies.argmax()].astype(np.float64) @ block < 0, -1, 1)
        return np.asarray((block * (signs * signs[0])).mean(1), np.float32)


def mixed(
    blocks: Iterable[NDArray[Any]], channel: int | None, name: str, warnings: list[str], look_ahead: int = _LOOK_AHEAD
) -> Iterator[Samples]:
    """Mixes a whole sound, and adds to `warnings` if it is silent."""
    mixer = Mixer(channel, name, look_ahead)
    yield from mixer.mix(blocks)
    if mixer.is_silent:
        warnings.append("is silent")


def sound_of(array: Any, rate: int, channel: int | None = None) -> Sound:
    warnings: list[str] = []
    return Sound(rate, 0.0, mixed(blocks_of(array), channel, "an array", warnings), warnings)


def blocks_of(array: Any) -> Iterator[NDArray[Any]]:
    """Splits a (samples,) or (samples, channels) array of floats or of 16-bit integers."""
    samples = np.asarray(array)
    samples = samples[:, None] if samples.ndim == 1 else samples
    if samples.ndim != 2 or not 0 < samples.shape[1] <= MOST_CHANNELS:
        raise Unreadable(f"an array must be (samples,) or (samples, channels), not {samples.shape}")
    if samples.dtype.kind != "f" and samples.dtype != np.int16:
        raise Unreadable(f"an array must hold floats from -1 to 1 or int16, not {samples.dtype}")
    scale = 2**-15 if samples.dtype == np.int16 else 1
    return (samples[start : start + BLOCK] * scale for start in range(0, len(samples), BLOCK))


def sound_of_standard_input(rate: int) -> Sound:
    """Reads raw 16-bit samples as they come. Ctrl-C ends them, as it ends a recording program."""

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

    warnings: list[str] = []
    return Sound(rate, 0.0, mixed(blocks(), None, "standard input", warnings, look_ahead=0), warnings)


def resampler(rate: int, new_rate: int, channels: int = 1) -> Callable[[Samples, bool], Samples]:
    """A function that resamples one sound part by part. Its second argument tells whether a part is the last."""
    if rate == new_rate:
        return lambda samples, _: samples
    stream = soxr.ResampleStream(rate, new_rate, channels)
    return lambda samples, is_last: np.asarray(stream.resample_chunk(samples, is_last))


def resampled(samples: Samples, rate: float, new_rate: float) -> Samples:
    return samples if rate == new_rate or not len(samples) else np.asarray(soxr.resample(samples, rate, new_rate))


class _Scale:
    """The gain that brings a sound between -1 and 1, judged by what has been seen of it. Ordinary sound gets 1."""

    def __init__(self) -> None:
        self.peak, self._level, self._quietest, self._loudest, self._finest = 0.0, 0.0, math.inf, 0.0, math.inf

    def see(self, samples: Samples) -> None:
        sizes = np.abs(samples, dtype=np.float64)
        self.peak = max(self.peak, peak := float(sizes.max(initial=0)))
        if peak > _LOUDEST_LEVEL:
            # A few clicks must not turn all the rest down.
            self._level = max(self._level, float(np.quantile(sizes, 0.99)))
        elif peak and self.peak < SILENT_PEAK:
            frames = sizes[: len(sizes) - len(sizes) % _FRAME].reshape(-1, _FRAME)
            means = frames[np.count_nonzero(frames, axis=1) > 0.9 * _FRAME].mean(1)
            self._quietest, self._loudest = means.min(initial=self._quietest), means.max(initial=self._loudest)
            self._finest = min(self._finest, sizes[sizes > 0].min())

    @property
    def is_out_of_range(self) -> bool:
        return self._level > _LOUDEST_LEVEL

    @property
    def is_faint(self) -> bool:
        """Whether it is too quiet to hear, but neither steady hiss nor the last bits of integer samples."""
        varies = self._loudest > _LEAST_VARIATION * self._quietest
        return bool(self.peak < SILENT_PEAK and varies and self.peak > _LEAST_STEPS * self._finest)

    @property
    def gain(self) -> float:
        if not (self.is_out_of_range or self.is_faint):
            return 1.0
        # Most often the factor of 16-bit integers was left out, or applied twice.
        likeliest = 2.0**15 if self.is_faint else 2.0**-15
        if _QUIETEST_PEAK <= self.peak * likeliest <= _LOUDEST_LEVEL:
            return likeliest
        return 2.0 ** -max(math.ceil(math.log2(self.peak)), _LEAST_EXPONENT)


@contextlib.contextmanager
def _ending_at_ctrl_c(descriptor: int) -> Iterator[None]:
    """Turns the first Ctrl-C into the end of the file, since it may come while the reader is busy elsewhere."""

    def end(*_: object) -> None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
        signal.signal(signal.SIGINT, usual)

    usual = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, end if callable(usual) else usual)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
