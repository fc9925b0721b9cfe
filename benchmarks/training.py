"""Training speed and peak memory beside Sockeye 3.1.34, on the same data, model, batch size and dropout."""

import argparse
import re
import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import corpus_file, machine, run_python, sockeye_environment

SMALL_MODEL = (
    "--num-layers 4 --transformer-model-size 128 --transformer-feed-forward-num-hidden 256 "
    "--transformer-attention-heads 4 --batch-size 4096"
)
WARM_UP_UPDATES = 5

#: Narrow buckets pad least, and are Sockeye's fastest setting here.
CONTESTANTS = {
    "Sockeye, --bucket-width 2": ("sockeye", ["--bucket-width", "2"]),
    "Sockeye, defaults": ("sockeye", []),
    "sockeye_like": ("ours", []),
}


def measure(trainer: str, flags: list[str], data: Path, updates: int) -> tuple[float, float]:
    names = {"-s": "train.en", "-t": "train.de", "-vs": "val.en", "-vt": "val.de"}
    files = [word for flag, name in names.items() for word in (flag, corpus_file(data, name))]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *("-m", "benchmarks.timed_training", trainer, WARM_UP_UPDATES, *files, *SMALL_MODEL.split(), *flags),
            *("--max-updates", WARM_UP_UPDATES + updates, "--decode-and-evaluate", 0, "--use-cpu", "-o", f"{folder}/m"),
        ]
        finished = run_python(command, sockeye_environment() if trainer == "sockeye" else None)
    return float(re.findall(r"tokens a second: (\S+)", finished.output)[-1]), finished.peak_megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tokenised train.en, train.de, val.en and val.de")
    parser.add_argument("--updates", type=int, default=25, help="timed updates in each turn")
    parser.add_argument("--rounds", type=int, default=2, help="turns of each contestant")
    arguments = parser.parse_args()
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in CONTESTANTS}
    for _ in range(arguments.rounds):
        for name, (trainer, flags) in CONTESTANTS.items():
            results[name].append(measure(trainer, flags, arguments.data, arguments.updates))
    speeds = {name: statistics.fmean(speed for speed, _ in turns) for name, turns in results.items()}
    rival = max(speed for name, speed in speeds.items() if CONTESTANTS[name][0] == "sockeye")
    print(f"{machine()}; float32\n\n| trainer | target tokens a second | each turn | ratio | peak memory |")
    print("| --- " * 5 + "|")
    for name, turns in results.items():
        each, memory = ", ".join(f"{speed:,.0f}" for speed, _ in turns), max(peak for _, peak in turns)
        print(f"| {name} | {speeds[name]:,.0f} | {each} | {speeds[name] / rival:.2f} | {memory:,.0f} MB |")


if __name__ == "__main__":
    main()
