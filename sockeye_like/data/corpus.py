"""Token ids in flat arrays, which may be mapped from disk and are then checked block by block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sockeye_like.storage.checksums import crc32_of

#: Part of the stored format. A sentence's first use checks a whole block, so they are small.
BLOCK_BYTES = 2**14
_STRETCHES, _STRETCH = 64, 2**15

Integers = NDArray[np.integer]


class CheckedArray:
    """An array whose blocks are checked against their CRCs at first use. Indexing is the only way to its values."""

    def __init__(
        self, values: NDArray[Any], checksums: NDArray[np.uint32] | None, damage: Callable[[int], Exception]
    ) -> None:
        """`damage` makes the error for the block at an offset. Without `checksums`, nothing is checked."""
        self.shape: tuple[int, ...] = values.shape
        self._values = values
        self._bytes = values.reshape(-1).view(np.uint8).data
        self._row_bytes = values.nbytes // max(1, len(values))
        self._checksums = np.zeros(0, np.uint32) if checksums is None else checksums
        self._unchecked = np.ones(len(self._checksums), bool)
        self._is_checked = not len(self._checksums)
        self._damage = damage

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> NDArray[Any]:
        result: NDArray[Any] = self._values[index]
        if not self._is_checked:
            self._check(self._blocks_of(index[0] if isinstance(index, tuple) else index))
        return result

    def check(self) -> None:
        self._check(np.arange(len(self._checksums)))

    def _blocks_of(self, rows: Any) -> NDArray[np.int64]:
        if isinstance(rows, slice):
            span = range(len(self))[rows]
            if not span:
                return np.zeros(0, np.int64)
            first, last = sorted((span[0], span[-1]))
            return np.arange(first * self._row_bytes // BLOCK_BYTES, -(-(last + 1) * self._row_bytes // BLOCK_BYTES))
        if isinstance(rows, int | np.integer):
            return self._blocks_of(slice(rows, rows + 1 or None))
        rows = np.asarray(rows)
        numbers = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64).ravel() % len(self)
        # A row may lie across the edge of a block.
        within = [*range(0, self._row_bytes - 1, BLOCK_BYTES), self._row_bytes - 1]
        return np.concatenate([(numbers * self._row_bytes + offset) // BLOCK_BYTES for offset in within])

    def _check(self, blocks: NDArray[np.int64]) -> None:
        new = np.unique(blocks[self._unchecked[blocks]])
        for block, checksum in zip(new.tolist(), self._checksums[new].tolist(), strict=True):
            offset = block * BLOCK_BYTES
            if crc32_of(self._bytes[offset : offset + BLOCK_BYTES]) != checksum:
                raise self._damage(offset)
        if len(new):
            self._unchecked[new] = False
            self._is_checked = not self._unchecked.any()


@dataclass(frozen=True)
class Sequences:
    """Sequences laid end to end, without start or end symbols."""

    #: (tokens, factors)
    ids: Integers | CheckedArray
    #: (sequences,): where each begins in `ids`
    starts: Integers | CheckedArray
    #: (sequences,)
    lengths: Integers | CheckedArray

    @classmethod
    def from_lengths(cls, ids: Integers, lengths: Integers) -> "Sequences":
        return cls(ids, np.cumsum(lengths, dtype=np.int64) - lengths, lengths)

    @classmethod
    def of(cls, lines: Sequence[Sequence[Sequence[int]]]) -> "Sequences":
        """Each line is the ids of its words, then those of each factor."""
        ids = np.concatenate([np.array(line, np.int64).T for line in lines])
        return cls.from_lengths(ids, np.array([len(line[0]) for line in lines]))

    def __len__(self) -> int:
        return len(self.lengths)

    def words(self, row: int) -> Integers:
        """The ids of one sequence, without its factors."""
        start = int(self.starts[row])
        return self.ids[start : start + int(self.lengths[row]), 0]

    def frequencies(self, vocabulary_size: int) -> NDArray[np.int64]:
        """How often each word occurs. Of a large corpus, only some stretches are counted."""
        starts = range(0, len(self.ids), max(_STRETCH, len(self.ids) // _STRETCHES))
        words = np.concatenate([self.ids[start : start + _STRETCH, 0] for start in starts])
        return np.bincount(words, minlength=vocabulary_size)

    def check(self) -> None:
        for array in (self.ids, self.starts, self.lengths):
            if isinstance(array, CheckedArray):
                array.check()

    def places(self, rows: Integers, further: int) -> NDArray[np.int64]:
        """Where a flattened, padded batch is not padding, if each sequence has so many `further` symbols.

        It goes by the lengths, since the id that pads may also be that of the start or the end.
        """
        lengths = self.lengths[rows].astype(np.int64) + further
        return np.flatnonzero(np.arange(lengths.max()) < lengths[:, None])

    def padded(self, rows: Integers, pad: int, first: int | None = None, last: int | None = None) -> NDArray[np.int64]:
        """A batch of shape (rows, positions, factors), with an optional symbol before and after each sequence."""
        lengths = self.lengths[rows].astype(np.int64)
        offset = first is not None
        longest = int(lengths.max())
        batch = np.full((len(rows), offset + longest + (last is not None), self.ids.shape[1]), pad, np.int64)
        row, position = np.nonzero(np.arange(longest) < lengths[:, None])
        batch[row, position + offset] = self.ids[self.starts[rows][row] + position]
        if first is not None:
            batch[:, 0] = first
        if last is not None:
            batch[np.arange(len(rows)), lengths + offset] = last
        return batch


@dataclass(frozen=True)
class ParallelCorpus:
    source: Sequences
    target: Sequences
    #: For learning preferences: a worse target for each source, which is empty where there is none
    rejected: Sequences | None = None

    def __len__(self) -> int:
        return len(self.source)
