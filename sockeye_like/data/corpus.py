"""Token ids in flat arrays, which may be mapped from disk and so shared by all workers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sockeye_like.data.checked_array import CheckedArray

Integers = NDArray[np.integer]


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
        """Without their factors."""
        start = int(self.starts[row])
        return self.ids[start : start + int(self.lengths[row]), 0]

    def check(self) -> None:
        for array in (self.ids, self.starts, self.lengths):
            if isinstance(array, CheckedArray):
                array.check()

    def places(self, rows: Integers, further: int) -> NDArray[np.int64]:
        """Where a flattened, padded batch is not padding, if each sequence has so many `further` symbols.

        Lengths tell, since the id that pads may also be that of the start or the end.
        """
        lengths = self.lengths[rows].astype(np.int64) + further
        return np.flatnonzero(np.arange(lengths.max()) < lengths[:, None])

    def padded(self, rows: Integers, pad: int, first: int | None = None, last: int | None = None) -> NDArray[np.int64]:
        """(rows, positions, factors), with an optional symbol before and after each sequence."""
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
class Frame:
    """The ids around a pair that a pretrained model expects. A corpus is stored without them."""

    before_source: tuple[int, ...]
    after_source: tuple[int, ...]
    #: The decoder starts from the first. The others are labels in training, and are forced in decoding.
    before_target: tuple[int, ...]
    #: The first ends a search.
    after_target: tuple[int, ...]

    @classmethod
    def of(cls, *parts: Sequence[int]) -> "Frame":
        return cls(*map(tuple, parts))

    @property
    def lengths(self) -> tuple[int, int]:
        """The positions that it adds to the source, and to the decoder's input."""
        return len(self.before_source) + len(self.after_source), len(self.before_target) + len(self.after_target) - 1


@dataclass(frozen=True)
class ParallelCorpus:
    source: Sequences
    target: Sequences

    def __len__(self) -> int:
        return len(self.source)
