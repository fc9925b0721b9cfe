"""Rows that belong to sentences, a different number to each."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Grouping:
    """Moves between (rows, size) and (sentences, most rows of one, heads, head size)."""

    def __init__(self, widths: Sequence[int], device: torch.device) -> None:
        self._shape = len(widths), max(widths)
        self._places: Tensor | None = None
        if min(widths) < max(widths):
            places = [sentence * max(widths) + row for sentence, width in enumerate(widths) for row in range(width)]
            self._places = torch.tensor(places, device=device)

    def spread(self, rows: Tensor, parts: tuple[int, int]) -> Tensor:
        if self._places is not None:
            rows = rows.new_zeros(self._shape[0] * self._shape[1], rows.shape[1]).index_copy_(0, self._places, rows)
        return rows.view(*self._shape, *parts)

    def collect(self, grouped: Tensor) -> Tensor:
        rows = grouped.reshape(self._shape[0] * self._shape[1], -1)
        return rows if self._places is None else rows.index_select(0, self._places)
