"""Time and memory of the transducer loss and its gradient, beside the same with the whole joint at once."""

import argparse
import resource
import time

import torch
from torch import Tensor, nn

from benchmarks.harness import machine, print_table, run_python
from sockeye_like.losses import transducer
from sockeye_like.process.lifecycle import keep_freed_memory

ROWS, FRAMES, LABELS, CLASSES, SIZE = 16, 470, 20, 4000, 256


def unsliced(frames: Tensor, predictions: Tensor, labels: Tensor, output: nn.Linear) -> Tensor:
    joint = output((frames[:, None] + predictions[:, :, None]).tanh()).log_softmax(3)
    wanted = nn.functional.pad(nn.functional.pad(labels, (0, 1))[:, :, None, None], (1, 0))
    blanks, emissions = joint.gather(3, wanted.expand(-1, -1, FRAMES, -1)).double().unbind(3)
    return -(transducer._arrivals(blanks, emissions) + blanks)[:, -1, -1].sum()


def measure(way: str) -> None:
    keep_freed_memory()
    torch.manual_seed(0)
    frames, predictions = (torch.randn(ROWS, count, SIZE, requires_grad=True) for count in (FRAMES, LABELS + 1))
    labels, output = torch.randint(1, CLASSES, (ROWS, LABELS)), nn.Linear(SIZE, CLASSES)
    lengths, counts = torch.full((ROWS,), FRAMES), torch.full((ROWS,), LABELS)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(2):
        start = time.perf_counter()
        if way == "sliced":
            loss = transducer.transducer_losses(frames, lengths, predictions, labels, counts, output).sum()
        else:
            loss = unsliced(frames, predictions, labels, output)
        loss.backward()
        seconds = time.perf_counter() - start
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(f"{way}|{seconds:.1f}|{megabytes:,.0f} MB|{loss.item():,.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=("sliced", "unsliced"), help="measure only this one, in this process")
    if way := parser.parse_args().way:
        measure(way)
        return
    runs = [run_python(["-m", "benchmarks.transducer", "--way", way]) for way in ("unsliced", "sliced")]
    print(f"{machine()}; {ROWS} recordings of {FRAMES} frames and {LABELS} labels, {CLASSES:,} classes")
    print_table(["joint", "seconds", "added memory", "loss"], [run.output.splitlines()[-1].split("|") for run in runs])


if __name__ == "__main__":
    main()
