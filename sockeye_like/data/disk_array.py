"""A value for each row of a corpus, kept on disk so that memory does not grow with the corpus."""

import itertools
import math
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

#: The rows that are in memory at once
BLOCK_ROWS = 2**19
#: A smaller array needs no file.
_BYTES_IN_MEMORY = 2**20


class DiskArray:
    """It is read and written in slices. Its file has no name, so not even a crash leaves it behind."""

    def __init__(self, dtype: DTypeLike, folder: Path) -> None:
        self.folder, self._dtype, self._length = folder, np.dtype(dtype), 0
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=str(folder))  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._length

    def spans(self) -> Iterator[slice]:
        return (slice(start, min(start + BLOCK_ROWS, len(self))) for start in range(0, len(self), BLOCK_ROWS))

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        """A copy."""
        start, stop, step = rows.indices(len(self))
        if step > 1:
            size = step * max(1, BLOCK_ROWS // step)
            parts = [self[first : min(first + size, stop)][::step].copy() for first in range(start, stop, size)]
            return np.concatenate(parts)
        self._file.seek(start * self._dtype.itemsize)
        return np.frombuffer(self._file.read(max(0, stop - start) * self._dtype.itemsize), self._dtype).copy()

    def __setitem__(self, rows: slice, values: NDArray[Any]) -> None:
        self._file.seek(rows.start * self._dtype.itemsize)
        self._file.write(values.astype(self._dtype, copy=False).tobytes())
        self._length = max(self._length, rows.start + len(values))

    def append(self, values: NDArray[Any]) -> None:
        self[len(self) :] = values


def repeats(arrays: Sequence[DiskArray]) -> list[DiskArray]:
    """For arrays of 64-bit hashes: whether each has occurred before, in its own array or an earlier one.

    Each block's distinct hashes are stored in order. Then each range of hashes is fetched from all blocks at once.
    """
    folder, blocks = arrays[0].folder, [(array, span) for array in arrays for span in array.spans()]
    ranges = math.ceil(sum(map(len, arrays)) / BLOCK_ROWS)
    limits = np.array([2**64 * number // ranges for number in range(1, ranges)], np.uint64)
    distinct, is_known = DiskArray(np.uint64, folder), DiskArray(np.bool_, folder)
    bounds = np.empty((len(blocks), ranges + 1), np.int64)
    for row, (array, span) in zip(bounds, blocks, strict=True):
        hashes = _firsts(array[span])[0]
        row[:] = len(distinct) + np.concatenate(([0], hashes.searchsorted(limits), [len(hashes)]))
        distinct.append(hashes)
    for starts, ends in itertools.pairwise(bounds.T):
        pieces = list(map(slice, starts.tolist(), ends.tolist()))
        flags = np.ones((ends - starts).sum(), bool)
        flags[_firsts(np.concatenate([distinct[piece] for piece in pieces]))[1]] = False
        for piece, part in zip(pieces, np.split(flags, np.cumsum(ends - starts)[:-1]), strict=True):
            is_known[piece] = part
    results = {array: DiskArray(np.bool_, folder) for array in arrays}
    for row, (array, span) in zip(bounds, blocks, strict=True):
        flags = np.ones(span.stop - span.start, bool)
        flags[_firsts(array[span])[1]] = is_known[row[0] : row[-1]]
        results[array].append(flags)
    return list(results.values())


def _firsts(values: NDArray[np.uint64]) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
    """The distinct values in order, and where each first occurs."""
    return np.unique(values, return_index=True)
