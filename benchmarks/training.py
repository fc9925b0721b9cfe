"""Training speed and memory beside Sockeye 3.1.34, Eole 0.6.4 and release 0.2, on the same data, model and batches."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.harness import eole_environment, machine, print_table, release_environment, sockeye_environment
from benchmarks.turns import Turn, started
from benchmarks.workloads import SHAPES, Workload
from sockeye_like.device.devices import has_bfloat16
from sockeye_like.nn.fast_paths import product
from sockeye_like.process.lifecycle import keep_freed_memory

CONTESTS = ("peers", "release", "execution", "workers", "sharding", "threads")
_ENVIRONMENTS = {"ours": dict, "0.2": release_environment, "sockeye": sockeye_environment, "eole": eole_environment}


@dataclass(frozen=True)
class Entry:
    trainer: str
    flags: str = ""
    workers: int = 1

    def title(self) -> str:
        name = {"ours": "sockeye_like", "0.2": "release 0.2"}.get(self.trainer, self.trainer.title())
        return name + f" `{self.flags}`" * bool(self.flags) + f", {self.workers} workers" * (self.workers > 1)


def entries(contest: str, device: torch.device) -> list[Entry]:
    """The first is the one that the others are compared with."""
    amp = "--amp " * (device.type == "cuda")
    if contest == "execution":
        return [Entry("ours", f"{amp}--execution {kind}") for kind in ("trace", "eager", "compile")]
    if contest == "workers":
        return [Entry("ours", f"{amp}--threads 1", workers) for workers in (1, 2)]
    if contest == "sharding":
        return [Entry("ours", f"{amp}--threads 1 --parallel {kind}", 2) for kind in ("ddp", "fsdp")]
    if contest == "threads":
        return [Entry("ours", "--threads 1"), Entry("ours"), Entry("0.2")]
    half = [Entry("ours", "--amp"), Entry("ours", "--amp --amp-level O2")] * bool(amp or has_bfloat16(device))
    if contest == "release":
        flags = ["", *(entry.flags for entry in half[:1])]
        return [Entry(trainer, own) for own in flags for trainer in ("0.2", "ours")]
    # Narrow buckets pad least, and are Sockeye's fastest setting.
    peers = [Entry("sockeye", f"{amp}--bucket-width 2"), Entry("sockeye", amp.strip()), Entry("eole")]
    return [*peers, Entry("0.2"), Entry("ours"), *half]


def product_speed(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second of a large matrix product, by the fastest way that we know."""
    size = 8192 if device.type == "cuda" else 2048
    matrix, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(3):
        start = time.perf_counter()
        float(product(matrix, matrix.t())[0, 0])
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tokenized train.en, train.de, val.en and val.de")
    parser.add_argument("--model", choices=SHAPES, default="small")
    parser.add_argument("--contest", choices=CONTESTS, default="peers")
    parser.add_argument("--busy", type=int, default=0, help="so many busy programs share the machine")
    parser.add_argument("--gpu", action="store_true", help="train on a GPU, with a vocabulary of 32,000")
    parser.add_argument("--rounds", type=int, default=15, help="timed turns of each trainer")
    parser.add_argument("--warm-up", type=int, default=3, help="turns before those")
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.backends.cuda.matmul.allow_tf32 = True
    device, updates = (torch.device("cuda"), 20) if arguments.gpu else (torch.device("cpu"), 2)
    half = torch.bfloat16 if has_bfloat16(device) else torch.float16 if arguments.gpu else torch.float32
    turns: dict[Entry, list[Turn]] = {entry: [] for entry in entries(arguments.contest, device)}
    peaks: dict[torch.dtype, list[float]] = {torch.float32: [], half: []}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        work = Workload(
            arguments.data, folder, SHAPES[arguments.model], arguments.gpu, 32000 if arguments.gpu else None
        )
        contestants = {}
        for number, entry in enumerate(turns):
            flags = (work.eole_flags if entry.trainer == "eole" else work.sockeye_flags)(f"model{number}")
            program = "ours" if entry.trainer == "0.2" else entry.trainer
            command = ["-m", "benchmarks.timed_training", program, *flags, *entry.flags.split()]
            contestants[entry] = stack.enter_context(started(command, _ENVIRONMENTS[entry.trainer](), entry.workers))
            contestants[entry].take_turn(updates * arguments.warm_up)
        for _ in range(arguments.busy):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        for _ in range(arguments.rounds):
            for entry, contestant in contestants.items():
                turns[entry].append(contestant.take_turn(updates))
            for dtype, speeds in peaks.items():
                speeds.append(product_speed(device, dtype))
    peak = {dtype: statistics.fmean(speeds) for dtype, speeds in peaks.items()}
    print(f"{machine()}{f', {torch.cuda.get_device_name()}' if arguments.gpu else ''}")
    print(f"{arguments.model} model, {work.vocabulary_size:,} words, {work.batch_size:,} tokens a batch")
    print("matrix products:", ", ".join(f"{speed / 1e9:,.0f} GFLOP/s in {dtype}" for dtype, speed in peak.items()))
    rates = {entry: sum(t.tokens for t in own) / sum(t.seconds for t in own) for entry, own in turns.items()}
    first, rows = next(iter(turns)), []
    for entry, rate in rates.items():
        in_half = "--amp" in entry.flags or (arguments.gpu and entry.trainer == "eole")
        share = rate * work.operations_a_token / peak[half if in_half else torch.float32]
        memory = f"{turns[entry][-1].megabytes:,.0f} MB"
        rows.append([entry.title(), f"{rate:,.0f}", f"{rate / rates[first]:.2f}", f"{share:.0%}", memory])
    print_table(["trainer", "target tokens a second", "ratio", "share of the products' peak", "peak memory"], rows)


if __name__ == "__main__":
    main()
