"""Trains the speech presets, and gives their word error rates, training times and real-time factors on one thread.

Runs that the output folder already holds are resumed, or taken as they are.
"""

import argparse
import itertools
import time
from pathlib import Path
from typing import Any

import soundfile
import torch

from benchmarks.harness import machine, print_table, train_preset
from sockeye_like import Model, load
from sockeye_like.data.audio.listing import Listing
from sockeye_like.metrics.scores import corpus_metrics

RUNS = ("ctc", "ctc-crf", "attention", "transducer", "streaming", "teacher")
WORD_SEARCHES = [{"lm_weight": one, "word_bonus": other} for one, other in itertools.product((0.25, 0.5, 1), (0, 2))]


def decode(model: Model, manifest: Path, streams: bool, **search: Any) -> tuple[float, float]:
    """The word error rate and the real-time factor, with reading and features but without loading the model."""
    listing, start = Listing.read([str(manifest)], "utf-8"), time.perf_counter()
    if streams:
        texts = [streamed(model, one.path, search) for one in listing.recordings]
    else:
        texts = model.transcribe(manifest, **search)
    factor = (time.perf_counter() - start) / sum(listing.seconds)
    return corpus_metrics("none")["wer"](texts, [one.text for one in listing.recordings]), factor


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
    parser.add_argument("--lm", help="an ARPA file for the CTC models; its weights are chosen on val.tsv")
    arguments, rows = parser.parse_args(), []
    training, validation, test = (arguments.data / f"{part}.tsv" for part in ("train", "val", "test"))
    torch.set_num_threads(1)
    for name in arguments.runs:
        folder, streams = arguments.output / name, name in ("streaming", "teacher")
        flags = ["--manifest", training, "--validation-manifest", validation]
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
    print(machine())
    print_table(["run", "word model", "minutes", "validation WER", "test WER", "real-time factor"], rows)


if __name__ == "__main__":
    main()
