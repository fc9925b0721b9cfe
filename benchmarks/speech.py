"""Trains the speech presets, and gives their word error rates, training times and real-time factors on one thread.

A second table has their errors on changed audio.
Runs that the output folder already holds are resumed, or taken as they are.
"""

import argparse
import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch

from benchmarks.harness import machine, print_table, train_preset
from sockeye_like import Model, load
from sockeye_like.audio.sound import Samples
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.metrics.table import corpus_metric

RUNS = ("ctc", "ctc-crf", "attention", "transducer", "streaming", "teacher")
WORD_SEARCHES = [
    {"lm_weight": weight, "word_bonus": bonus} for weight, bonus in itertools.product((0.25, 0.5, 1), (0, 2))
]


def with_white_noise(samples: Samples, decibels: float) -> Samples:
    noise = np.random.default_rng(len(samples)).standard_normal(len(samples))
    return samples + noise * samples.std() * 10 ** (-decibels / 20)


#: Each gives the changed samples and their rate. None uses the augmentation that training does.
CONDITIONS = {
    "clean": lambda samples, rate: (samples, rate),
    "-20 dB": lambda samples, rate: (samples / 10, rate),
    "peak-normalized": lambda samples, rate: (samples / abs(samples).max(), rate),
    "white noise at 15 dB": lambda samples, rate: (with_white_noise(samples, 15), rate),
    "8 kHz": lambda samples, rate: (soxr.resample(samples, rate, 8000), 8000),
}


def recordings_of(manifest: Path) -> tuple[list[Samples], int, list[str]]:
    """Their samples, their one rate and their texts."""
    recordings = Manifest.read([str(manifest)], RecordingOptions()).recordings
    sounds, rates = zip(*(soundfile.read(recording.path, dtype="float32") for recording in recordings), strict=True)
    (rate,) = set(rates)
    return list(sounds), rate, [recording.text for recording in recordings]


def word_error_rate(texts: list[str], references: list[str]) -> float:
    return corpus_metric("wer", "none")(texts, references)


def errors_in_conditions(model: Model, manifest: Path) -> list[str]:
    (sounds, rate, references), errors = recordings_of(manifest), []
    for change in CONDITIONS.values():
        changed, rates = zip(*(change(sound, rate) for sound in sounds), strict=True)
        # As a file would hold them
        stored = [(sound.clip(-1, 1) * 32767).round().astype(np.int16) for sound in changed]
        errors.append(f"{word_error_rate(model.transcribe(stored, sample_rate=rates[0]), references):.1f}")
    return errors


def decode(model: Model, path: Path, streams: bool, **search: Any) -> tuple[float, float]:
    """The word error rate and the real-time factor, with reading and features but without loading the model."""
    manifest, start = Manifest.read([str(path)], RecordingOptions()), time.perf_counter()
    if streams:
        texts = [streamed(model, recording.path, search) for recording in manifest.recordings]
    else:
        texts = model.transcribe(path, **search)
    factor = (time.perf_counter() - start) / sum(manifest.seconds)
    return word_error_rate(texts, [recording.text for recording in manifest.recordings]), factor


def streamed(model: Model, path: str, search: dict[str, Any]) -> str:
    with soundfile.SoundFile(path) as audio:
        stream = model.stream(sample_rate=audio.samplerate, **search)
        for samples in audio.blocks(audio.samplerate // 10):
            stream.feed(samples)
    return stream.finish().text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.tsv, val.tsv and test.tsv")
    parser.add_argument("output", type=Path, help="a folder for the models")
    parser.add_argument("--runs", choices=RUNS, nargs="+", default=RUNS, help="teacher needs ctc before it")
    parser.add_argument("--seed", type=int, default=1, help="each needs an output folder of its own")
    parser.add_argument("--lm", help="an ARPA file for the CTC models; its weights are chosen on val.tsv")
    arguments, rows, robustness = parser.parse_args(), [], []
    training, validation, test = (arguments.data / f"{part}.tsv" for part in ("train", "val", "test"))
    torch.set_num_threads(1)
    for name in arguments.runs:
        folder, streams = arguments.output / name, name in ("streaming", "teacher")
        flags = ["--manifest", training, "--validation-manifest", validation, "--seed", arguments.seed]
        flags += ["--teacher-model", arguments.output / "ctc"] if name == "teacher" else []
        minutes = train_preset(f"speech/{'streaming' if streams else name}", flags, folder)
        model, choices = load(folder, use_cpu=True), [[{}]]
        if arguments.lm and name not in ("attention", "transducer"):
            choices.append([{"lm": arguments.lm, **weights} for weights in WORD_SEARCHES])
        for searches in choices:
            tried = [(decode(model, validation, False, **search)[0], search) for search in searches]
            best, search = min(tried, key=lambda pair: pair[0])
            errors, factor = decode(model, test, streams, **search)
            words = f"weight {search['lm_weight']}, bonus {search['word_bonus']}" if search else "none"
            rows.append([name, words, f"{minutes:.1f}", f"{best:.1f}", f"{errors:.1f}", f"{factor:.4f}"])
        robustness += [[name, part.stem, *errors_in_conditions(model, part)] for part in (validation, test)]
    print(machine())
    print_table(["run", "word model", "minutes", "validation WER", "test WER", "real-time factor"], rows)
    print_table(["run", "part", *CONDITIONS], robustness)


if __name__ == "__main__":
    main()
