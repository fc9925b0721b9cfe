"""Preparing a corpus that is repeated to millions of pairs, and starting and resuming training on it."""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Finished, corpus_file, machine, run_python, sockeye_environment
from benchmarks.workloads import SHAPES
from sockeye_like.storage.lines import read_lines


def repeat(data: Path, pairs: int | None, folder: Path) -> list[object]:
    """Returns the flags that name the files."""
    words: list[object] = []
    for flag, name in (("-s", "train.en"), ("-t", "train.de")):
        lines = [f"{line}\n" for line in read_lines(str(corpus_file(data, name)), "utf-8")]
        with (folder / name).open("w") as file:
            file.writelines(itertools.islice(itertools.cycle(lines), pairs or len(lines)))
        words += [flag, folder / name]
    return words


def prepare(text: list[object], output: Path, package: str = "sockeye_like", processes: int = 1) -> Finished:
    command = ["-m", f"{package}.prepare_data", *text, "--shared-vocab", "--max-processes", processes, "-o", output]
    return run_python(command, sockeye_environment() if package == "sockeye" else None)


def training_flags(data: Path, prepared: Path, output: Path) -> list[object]:
    validation = ["-vs", corpus_file(data, "val.en"), "-vt", corpus_file(data, "val.de"), "--decode-and-evaluate", 0]
    return ["-m", "sockeye_like.train", "-d", prepared, *validation, *SHAPES["small"].flags, "-o", output, "--use-cpu"]


def worker_megabytes(flags: list[object], output: Path) -> float:
    """The memory that the second of two workers shares with no file, once it trains."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", 2]
    command = [*launch, *flags, "--batch-size", 256, "--checkpoint-interval", 5, "--max-updates", 1000]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as agent:
        while not (output / "params.best").exists() and agent.poll() is None:
            time.sleep(0.2)
        (worker,) = re.findall(r"is process (\d+)", (output / "secondary_worker_logs" / "1.log").read_text())
        (kilobytes,) = re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{worker}/status").read_text())
        agent.terminate()
    return int(kilobytes) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tokenized train.en, train.de, val.en and val.de")
    parser.add_argument(
        "--millions", type=int, default=10, help="pairs of the largest corpus; each takes 210 MB of disk"
    )
    parser.add_argument("--only-largest", action="store_true", help="leave out the comparison with Sockeye")
    arguments = parser.parse_args()
    data, largest = arguments.data, f"{arguments.millions} million"
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        prepare(repeat(data, None, folder), folder / "small")
        turns = {}
        if not arguments.only_largest:
            million = repeat(data, 10**6, folder)
            turns["Sockeye | 1 million"] = prepare(million, folder / "theirs", "sockeye")
            turns["sockeye_like | 1 million"] = prepare(million, folder / "large")
            turns["sockeye_like, 2 processes | 1 million"] = prepare(million, folder / "large", processes=2)
        turns[f"sockeye_like | {largest}"] = prepare(repeat(data, arguments.millions * 10**6, folder), folder / "large")
        print(f"{machine()}\n\n| preparing | pairs | seconds | peak memory |\n" + "| --- " * 4 + "|")
        for name, turn in turns.items():
            print(f"| {name} | {turn.seconds:.1f} | {turn.peak_megabytes:,.0f} MB |", flush=True)
        print("\n| corpus | on disk | start | resume | a second worker's own memory |\n" + "| --- " * 5 + "|")
        for name, title in (("small", "as it is"), ("large", f"{largest} pairs")):
            flags = training_flags(data, folder / name, folder / f"{name}.model")
            start, resume = (run_python([*flags, "--max-updates", updates]).seconds for updates in (1, 2))
            memory = worker_megabytes([*flags, "-o", folder / f"{name}.two"], folder / f"{name}.two")
            size = sum(path.stat().st_size for path in (folder / name).iterdir()) / 2**20
            print(f"| {title} | {size:,.0f} MB | {start:.1f} s | {resume:.1f} s | {memory:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
