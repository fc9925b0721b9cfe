"""SIGKILL at random moments on 1, 2 and 4 workers. Each run must end exactly as an unbroken one does.

Workers are forked from a process that has already imported torch, so that the kills land in the work (preparing,
resuming, updates, decoding and saves) and not in Python's start-up.
"""

import argparse
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks.harness import machine
from sockeye_like import train
from sockeye_like.demos.number_words import distinct_numbers, english, german
from sockeye_like.training.checkpoint.history import read_metrics

# Frequent checkpoints, dropout, pruning, and plateaus that roll back.
FLAGS = (
    "--num-layers 1 --transformer-model-size 32 --transformer-attention-heads 2 --batch-size 100 --threads 1 "
    "--transformer-feed-forward-num-hidden 32 --initial-learning-rate 0.01 --checkpoint-interval 3 --use-cpu "
    "--decode-and-evaluate 3 --optimized-metric chrf --learning-rate-reduce-num-not-improved 3 --keep-last-params 2 -q"
)
TIMINGS = ("time-elapsed", "decode-walltime-val", "avg-sec-per-sent-val")

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.utils.tensorboard",
        "matplotlib.figure",
        "sockeye_like.training.run",
        "sockeye_like.tasks.translation.job",
    ]
)


def work(words: list[str], rank: int, workers: int, port: int) -> None:
    if workers > 1:
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": workers, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in variables.items()}, MASTER_ADDR="127.0.0.1")
    # tqdm's usual lock is a named semaphore here, which a killed process would leave behind.
    tqdm.set_lock(threading.RLock())
    # A survivor's report of the lost worker is expected.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    train.main(words)


def launch(words: list[str], workers: int, kill_after: float | None, generator: random.Random) -> bool:
    """Returns whether it was killed: one worker or all, and the rest a moment later, as a launcher would."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = [context.Process(target=work, args=(words, rank, workers, port)) for rank in range(workers)]
    for process in processes:
        process.start()
    processes[0].join(kill_after)
    killed = processes[0].is_alive()
    if killed:
        for victim in generator.sample(processes, generator.choice([1, workers])):
            victim.kill()
        time.sleep(0.1)
        for process in processes:
            process.kill()
    for process in processes:
        process.join()
    if not killed and any(process.exitcode for process in processes):
        sys.exit(f"A launch failed:\n{Path(words[-1], 'log').read_text()[-2000:]}")
    return killed


def result(model: Path) -> object:
    rows = [{key: value for key, value in row.items() if key not in TIMINGS} for row in read_metrics(model)]
    files = {path.name: torch.load(path, weights_only=True) for path in model.glob("params.*")}
    return rows, {(file, name): tensor.tolist() for file, weights in files.items() for name, tensor in weights.items()}


def soak(folder: Path, workers: int, kills: int, updates: int, generator: random.Random) -> tuple[int, int]:
    """Returns how many runs it took to use up the kills, and how many of those ended differently."""

    def words(name: str) -> list[str]:
        data = f"-s {folder}/train.en -t {folder}/train.de -vs {folder}/val.en -vt {folder}/val.de"
        return f"{data} {FLAGS} --max-updates {updates} -o {folder}/{workers}.{name}".split()

    start = time.perf_counter()
    launch(words("unbroken"), workers, None, generator)
    longest_wait = (time.perf_counter() - start) / 2
    runs = differing = 0
    while kills:
        runs += 1
        model = folder / f"{workers}.{runs}"
        while launch(words(str(runs)), workers, generator.uniform(0, longest_wait) if kills else None, generator):
            kills -= 1
            if (model / "params.best").is_symlink():
                torch.load(model / "params.best", weights_only=True)
        differing += result(model) != result(folder / f"{workers}.unbroken")
    return runs, differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--updates", type=int, default=90, help="of each run")
    arguments = parser.parse_args()
    generator, numbers, failures = random.Random(0), distinct_numbers(1000), 0
    warm_up = context.Process(target=int)
    warm_up.start()
    warm_up.join()
    print(f"{machine()}\n\n| workers | kills | runs | runs that differ from the unbroken one |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        for name, own in (("val", numbers[:30]), ("train", numbers[30:])):
            for suffix, spell in (("en", english), ("de", german)):
                Path(temporary, f"{name}.{suffix}").write_text("".join(f"{spell(number)}\n" for number in own))
        for index, workers in enumerate((1, 2, 4)):
            kills = len(range(index, arguments.kills, 3))
            runs, differing = soak(Path(temporary), workers, kills, arguments.updates, generator)
            print(f"| {workers} | {kills} | {runs} | {differing} |", flush=True)
            failures += differing
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
