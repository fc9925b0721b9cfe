"""The memory that training takes on a CPU, in multiples of the weights and above that of a run on a tiny model.

``python -m benchmarks.memory`` trains 141 MB of weights for 36 checkpoints, most of which roll back on a plateau, and
then resumes. With ``--watch``, it prints the memory of any run every five minutes.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import machine, print_table, run_python

MINUTES = 5
CHECKPOINTS = 36

_TRAIN = ["-m", "sockeye_like.train"]
#: Batches are small, so that activations count for little. Each checkpoint without progress rolls back.
_RUN = (
    "--use-cpu --batch-type sentence --batch-size 4 --checkpoint-interval 2 --decode-and-evaluate 0 "
    "--keep-last-params 1 --learning-rate-reduce-num-not-improved 1 --initial-learning-rate 0.003"
)
_TINY = "--num-layers 1 --transformer-model-size 16 --transformer-feed-forward-num-hidden 16"
_LARGE = "--num-layers 5"


def watch(flags: list[str]) -> None:
    with subprocess.Popen([sys.executable, *_TRAIN, *flags]) as run:
        minutes = 0
        while True:
            try:
                sys.exit(run.wait(60 * MINUTES))
            except subprocess.TimeoutExpired:
                minutes += MINUTES
            status = Path(f"/proc/{run.pid}/status").read_text()
            now, peak = (int(re.findall(rf"{key}:\s+(\d+)", status)[0]) // 1024 for key in ("VmRSS", "VmHWM"))
            print(f"{minutes} minutes: {now:,} MB, peak {peak:,} MB", flush=True)


def write_noise(folder: Path) -> list[object]:
    """Text with nothing to learn, so that a plateau comes soon. Returns the flags that name it."""
    chance, words = random.Random(0), list[object]()
    for flag, lines in (("-s", 200), ("-t", 200), ("-vs", 4), ("-vt", 4)):
        text = (" ".join(f"w{chance.randrange(200)}" for _ in range(6)) for _ in range(lines))
        (folder / flag[1:]).write_text("".join(f"{line}\n" for line in text))
        words += [flag, folder / flag[1:]]
    return words


def measure(folder: Path, flags: list[str]) -> None:
    common, model = [*_TRAIN, *write_noise(folder), *_RUN.split(), *flags], folder / "model"
    empty = run_python([*common, *_TINY.split(), "-o", folder / "tiny", "--max-updates", 8]).peak_megabytes
    first, resumed = (
        run_python([*common, *_LARGE.split(), "-o", model, "--max-updates", 2 * checkpoints])
        for checkpoints in (CHECKPOINTS, CHECKPOINTS + 3)
    )
    weights = (model / "params.best").stat().st_size / 2**20
    so_far = [float(one) for one in re.findall(r"memory-mb (\d+)", first.output)]
    peaks = {
        **{f"at checkpoint {number}": so_far[number - 1] for number in (1, 2, 12, 24, CHECKPOINTS)},
        "at the end": first.peak_megabytes,
        "of a resume for three more": resumed.peak_megabytes,
    }
    stored = sum(path.stat().st_size for path in (model / "training_state").glob("*.pt")) / 2**20
    print(f"{machine()}\nWeights: {weights:.0f} MB. Empty run: {empty:.0f} MB. Two states: {stored:,.0f} MB.")
    print(f"Rollbacks: {first.output.count('goes back')}, and {resumed.output.count('goes back')} after the resume.")
    rows = [[name, f"{peak:,.0f} MB", f"{(peak - empty) / weights:.1f}"] for name, peak in peaks.items()]
    print_table(["peak", "resident", "above the empty run, in weights"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to train.", allow_abbrev=False)
    parser.add_argument("--watch", action="store_true", help="only watch the run that the other flags describe")
    arguments, flags = parser.parse_known_args()
    if arguments.watch:
        watch(flags)
    else:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), flags)


if __name__ == "__main__":
    main()
