"""Trains the speech presets, and gives their word error rates, training times and real-time factors of decoding.

Runs that the output folder already holds are resumed, or taken as they are.
"""

import argparse
import time
from pathlib import Path

from benchmarks.harness import ROOT, machine, print_table, run_python
from sockeye_like import load
from sockeye_like.data.speech.listing import Listing
from sockeye_like.overlap import overlaps
from sockeye_like.training.metrics_files import read_metrics

PRESETS = ("ctc", "attention", "transducer")


def decode(model: Path, manifest: Path) -> tuple[float, float]:
    """The word error rate and the real-time factor, with reading and features but without loading the model."""
    listing, loaded = Listing.read(str(manifest), "utf-8"), load(model, use_cpu=True)
    start = time.perf_counter()
    texts = loaded.transcribe(manifest)
    factor = (time.perf_counter() - start) / sum(listing.seconds)
    return overlaps("none")["wer"](texts, [one.text for one in listing.recordings]), factor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.tsv, val.tsv and test.tsv")
    parser.add_argument("output", type=Path, help="a folder for the models")
    parser.add_argument("--presets", choices=PRESETS, nargs="+", default=PRESETS)
    arguments, rows = parser.parse_args(), []
    manifests = ["--manifest", arguments.data / "train.tsv", "--validation-manifest", arguments.data / "val.tsv"]
    for name in arguments.presets:
        model, preset = arguments.output / name, ROOT / "arguments" / "speech" / f"{name}.yaml"
        run_python(["-m", "sockeye_like.train", "--config", preset, *manifests, "-o", model, "--use-cpu"])
        (validation, _), (test, factor) = (decode(model, arguments.data / f"{part}.tsv") for part in ("val", "test"))
        minutes = read_metrics(model)[-1]["time-elapsed"] / 60
        rows.append([name, f"{minutes:.1f}", f"{validation:.1f}", f"{test:.1f}", f"{factor:.4f}"])
    print(machine())
    print_table(["preset", "minutes", "validation WER", "test WER", "real-time factor"], rows)


if __name__ == "__main__":
    main()
