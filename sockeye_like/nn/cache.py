"""What a decoder layer keeps from one step of a search to the next. Each row is one hypothesis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sockeye_like.runtime import cuda

#: Both (rows, key-value heads, positions, head size)
KeysAndValues = tuple[Tensor, Tensor]


class Rows:
    """The hypotheses of one step. The sentences follow each other, each with as many rows as `widths` says."""

    def __init__(self, parents: Sequence[int], widths: Sequence[int], device: torch.device) -> None:
        #: For each row, the row of the step before that it continues
        self.parents = cuda.indices(parents, device)
        self._shape = len(widths), max(widths)
        self._places: Tensor | None = None
        if min(widths) < max(widths):
            self._places = cuda.indices(np.flatnonzero(np.arange(max(widths)) < np.array(widths)[:, None]), device)

    def by_sentence(self, rows: Tensor, heads: int, head_size: int) -> Tensor:
        """From (rows, size) to (sentences, heads, the most rows of one, head size), padded with zeros."""
        sentences, width = self._shape
        if width == 1:
            return rows.view(sentences, heads, 1, head_size)
        if self._places is not None:
            rows = rows.new_zeros(sentences * width, rows.shape[1]).index_copy_(0, self._places, rows)
        return rows.view(sentences, width, heads, head_size).transpose(1, 2)

    def flattened(self, grouped: Tensor) -> Tensor:
        """The inverse of `by_sentence`."""
        sentences, width = self._shape
        rows = (grouped if width == 1 else grouped.transpose(1, 2)).reshape(sentences * width, -1)
        return rows if self._places is None else rows.index_select(0, self._places)


@dataclass(slots=True)
class Cache:
    rows: Rows
    #: The projection of the encoder's states, with a row for each sentence
    memory: KeysAndValues | None = None
    #: Self-attention's keys and values, or a recurrent layer's state. Its rows are still those of the step before:
    #: they are reordered only when it is next read, which has to copy it anyway.
    past: Tensor | None = None

    def extend(self, newest: Tensor) -> KeysAndValues:
        """Add one position, and return all. `newest` is (rows, key heads and then value heads, 1, head size)."""
        past, (rows, both, _, size) = self.past, newest.shape
        positions = 1 if past is None else past.shape[0] + 1
        self.past = longer = newest.new_empty((positions, rows, both, 1, size))
        if past is not None:
            torch.index_select(past, 1, self.rows.parents, out=longer[:-1])
        longer[-1] = newest
        # The keys and the values are its two halves, with the positions moved to the third axis.
        shape, strides = (rows, both // 2, positions, size), (both * size, size, rows * both * size, 1)
        return longer.as_strided(shape, strides), longer.as_strided(shape, strides, both // 2 * size)

    def recurrent_state(self) -> Tensor | None:
        return None if self.past is None else self.past.index_select(0, self.rows.parents)
