"""The time and memory that planning batches takes, at the start and on a resume late in an epoch.

The lengths are computed from each pair's number, so no corpus is needed and no disk is read.
"""

import argparse
import resource
import time

import numpy as np

from benchmarks.harness import machine, print_table
from sockeye_like.data.batching import BLOCK_SIZE, BlockBatchLoader, Examples, Lengths
from sockeye_like.data.corpus import Integers
from sockeye_like.data.options import OrderOptions


def lengths_of(rows: Integers | slice) -> Lengths:
    assert not isinstance(rows, slice)
    source, target = ((2 + rows * factor % 95).astype(np.uint8) for factor in (7919, 104729))
    return Lengths(np.maximum(source, target), target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[10**7, 10**8, 10**9])
    rows = []
    for pairs in parser.parse_args().pairs:
        examples, start = Examples([pairs], (), lengths_of, len), time.perf_counter()
        batch_loader = BlockBatchLoader(examples, OrderOptions(), seed=1)
        batch_loader.take(100)
        state, middle = batch_loader.state_dict(), time.perf_counter()
        state["block"]["number"] = pairs // BLOCK_SIZE - 1
        batch_loader = BlockBatchLoader(examples, OrderOptions(), seed=1)
        batch_loader.load_state_dict(state)
        batch_loader.take(1)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        rows.append([f"{pairs:,}", f"{middle - start:.1f}", f"{time.perf_counter() - middle:.1f}", f"{peak:.0f} MB"])
    print(machine())
    print_table(["pairs", "seconds to start", "to resume", "peak memory so far"], rows)


if __name__ == "__main__":
    main()
