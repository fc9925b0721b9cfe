"""Recognizing sung digits: a made-up language in which each digit is a little tune."""

import shlex
import sys
import wave
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sockeye_like.api.load import load
from sockeye_like.api.train import TrainConfig, train
from sockeye_like.demos.options import writing_corpus
from sockeye_like.metrics.table import corpus_metric

WORDS = "zero one two three four five six seven eight nine".split()

_NOTES = (330, 520, 820, 1300)
_TUNES = [(first, second) for first in _NOTES for second in _NOTES if first != second]
_SHOWN = 6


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
    """Write the manifest, and WAV files in a folder that is named after it. Returns their texts."""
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


def show(folder: Path, updates: int) -> None:
    training, validation, unseen = (folder / f"tunes-{part}.tsv" for part in ("train", "val", "unseen"))
    with writing_corpus(folder) as staging:
        write_recordings(staging / training.name, 600, seed=0)
        write_recordings(staging / validation.name, 50, seed=1)
        references = write_recordings(staging / unseen.name, 100, seed=2)
    model = folder / "tunes.model"
    train(
        TrainConfig(
            task="speech",
            manifest=str(training),
            validation_manifest=str(validation),
            output=str(model),
            overwrite_output=True,
            units="word",
            num_mel_bins=24,
            encoder="conformer",
            subsampling_channels=16,
            num_layers=(2, 2),
            transformer_model_size=(48, 48),
            transformer_attention_heads=(2, 2),
            transformer_feed_forward_num_hidden=(96, 96),
            batch_frames=2000,
            initial_learning_rate=0.005,
            learning_rate_scheduler_type="linear-decay",
            learning_rate_warmup=50,
            gradient_clipping_type="norm",
            max_updates=updates,
            checkpoint_interval=max(1, updates // 5),
        )
    )
    results = load(model).transcriptions(unseen)
    print("\nRecordings that the model has never heard, in which each digit is a tune of two notes:\n")
    for number, (result, reference) in enumerate(zip(results[:_SHOWN], references, strict=False)):
        words = "  ".join(f"{word.text} ({word.start:.2f} s)" for word in result.words or ())
        print(f"  {number}.wav  {words}" + (f"  (should be: {reference})" if result.text != reference else ""))
    errors = corpus_metric("wer", "none")([result.text for result in results], references)
    print(f"\nScore: {errors:.1f}% word errors on {len(results)} recordings\nPlot:  {model / 'training.png'}")
    example = unseen.with_suffix("") / "0.wav"
    print("Try:  ", shlex.join([sys.executable, "-m", "sockeye_like.transcribe", "-q", "-m", str(model), str(example)]))
