"""How many sentences are searched at once: as many as the device is fastest with, and has the memory for."""

import bisect
from collections.abc import Iterator, Sequence

import torch

from sockeye_like.device import cuda
from sockeye_like.device.memory import available_memory
from sockeye_like.inference.text.engine import Engine

#: Larger batches are no faster. A GPU's figure is an estimate.
_ON_A_CPU, _ON_A_GPU = 64, 256
#: With a wider beam, or more samples, a batch has fewer sentences.
_USUAL_BEAM = 10
#: A CPU's cores share a few lines out, if there are so many for each.
_LEAST_SHARE = 8
#: A step costs about as much as so many sentences add to it.
_COST_OF_A_STEP = 4
#: The rest is for the other searches that a CPU runs in parallel.
_SHARE_OF_MEMORY = 0.2
#: For each position, a Transformer of B bytes caches 0.02 to 0.12 times B ** (2 / 3), from 3 million to 7 billion
#: parameters. A step holds two copies.
_CACHE_FACTOR = 0.25
#: A search that needs less is not worth asking the system.
_NEGLIGIBLE_BYTES = 2**26


def fastest_batch_size(device: torch.device) -> int:
    return _ON_A_GPU if cuda.is_gpu(device) else _ON_A_CPU


def batches_of(
    positions: Sequence[int], given_size: int | None, engine: Engine, beam_size: int, vocabulary_size: int
) -> Iterator[slice]:
    """`positions` has the most that each sentence's input and output may take together. The longest come first."""
    device, count, start = engine.device, len(positions), 0
    fastest = max(1, fastest_batch_size(device) * _USUAL_BEAM // max(_USUAL_BEAM, beam_size))
    most, cores = given_size or fastest, 1 if cuda.is_gpu(device) else torch.get_num_threads()
    shares = min(cores, count // _LEAST_SHARE)
    ends = _even_shares(positions, shares) if shares > 1 and count <= shares * most else [count]
    while start < count:
        size = min(most, next(end for end in ends if end > start) - start)
        cache = max(positions[start : start + size]) * _CACHE_FACTOR * engine.weight_bytes ** (2 / 3)
        # A hypothesis also has logits and log-probabilities, in float32.
        each = beam_size * (cache + 8 * vocabulary_size)
        if not given_size and size * each > _NEGLIGIBLE_BYTES:
            free = cuda.free_memory(device) if cuda.is_gpu(device) else available_memory()
            size = max(1, min(size, int(_SHARE_OF_MEMORY * free / each)))
        yield slice(start, start + size)
        start += size


def _even_shares(positions: Sequence[int], count: int) -> list[int]:
    """Where to end so many batches, for all to take the same time. Those of long sentences get fewer."""

    def ends(budget: int) -> list[int]:
        found, left = list[int](), -1
        for index, length in enumerate(positions):
            if left < length:
                found, left = [*found, index], budget - _COST_OF_A_STEP * length
            left -= length
        return [*found[1:], len(positions)]

    budgets = range(sum(positions) + _COST_OF_A_STEP * positions[0] + 1)
    return ends(bisect.bisect_left(budgets, True, key=lambda budget: len(ends(budget)) <= count))
