"""A made-up spoken language for the demo: each digit is a little tune, sung by a voice of random pitch and pace."""

import wave
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

WORDS = "zero one two three four five six seven eight nine".split()

_NOTES = (330, 520, 820, 1300)
_TUNES = [(first, second) for first in _NOTES for second in _NOTES if first != second]


def sing(digits: list[int], random: np.random.Generator, rate: int) -> NDArray[np.float64]:
    pitch, pace, parts = random.uniform(0.9, 1.1), random.uniform(0.85, 1.15), [np.zeros(rate // 10)]
    for digit in digits:
        for note in _TUNES[digit]:
            times = np.arange(int(0.13 * pace * rate)) / rate
            tone = sum(np.sin(2 * np.pi * note * pitch * harmonic * times) / harmonic for harmonic in (1, 2))
            parts.append(tone * np.hanning(len(times)) ** 0.5 * random.uniform(0.1, 0.4))
        parts.append(np.zeros(int(random.uniform(0.1, 0.2) * rate)))
    samples = np.concatenate(parts)
    return samples + random.normal(0, 0.003, len(samples))


def write_recordings(manifest: Path, count: int, seed: int, rate: int = 8000) -> list[str]:
    """WAV files in a folder that is named after the manifest. Returns their texts."""
    random, texts = np.random.default_rng(seed), []
    manifest.with_suffix("").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        digits = random.integers(0, 10, random.integers(1, 5)).tolist()
        with wave.open(str(manifest.with_suffix("") / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes((sing(digits, random, rate) * 32767).astype("<i2").tobytes())
        texts.append(" ".join(WORDS[digit] for digit in digits))
    rows = [f"{manifest.stem}/{number}.wav\t{text}\n" for number, text in enumerate(texts)]
    manifest.write_text("audio\ttext\n" + "".join(rows), encoding="utf-8")
    return texts
