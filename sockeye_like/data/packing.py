"""Sequence packing: several sentence pairs in each row, so that batches of mixed lengths need next to no padding."""

import bisect
import math
from collections.abc import Sequence

import numpy as np

from sockeye_like.data.corpus import Integers

#: A GPU's attention copies a mask whose width is no multiple of this.
_ALIGNMENT = 16
#: A row's last gap is on average half of a short sentence, so a row should hold several.
_LEAST_SENTENCES = 4
#: Attention's cost for each token grows with the width of its row.
_WIDE = 128


def row_widths(longest: Sequence[int], means: Sequence[float]) -> tuple[int, int]:
    """Widths for the source and the target that hold the longest sentences, and fill up at the same pace."""
    needed = max(most / mean for most, mean in zip(longest, means, strict=True))
    sentences = max(needed, min(_LEAST_SENTENCES, _WIDE / max(means)))
    source, target = (
        _ALIGNMENT * max(math.ceil(most / _ALIGNMENT), round(sentences * mean / _ALIGNMENT))
        for most, mean in zip(longest, means, strict=True)
    )
    return source, target


def packed_rows(source: Integers, target: Integers, widths: tuple[int, int]) -> list[list[int]]:
    """The pairs of each row, by their places among these lengths. A row takes the largest that fit, one by one."""
    # In these units both sides have the same room.
    source, target = source.astype(np.int64) * widths[1], target.astype(np.int64) * widths[0]
    order = np.argsort(np.maximum(source, target), kind="stable")
    sizes, left = np.maximum(source, target)[order].tolist(), order.tolist()
    source_sizes, target_sizes, rows = source.tolist(), target.tolist(), []
    while left:
        row, source_room, target_room = [], widths[0] * widths[1], widths[0] * widths[1]
        while fitting := bisect.bisect_right(sizes, min(source_room, target_room)):
            del sizes[fitting - 1]
            row.append(pair := left.pop(fitting - 1))
            source_room, target_room = source_room - source_sizes[pair], target_room - target_sizes[pair]
        assert row, "a pair is wider than a row"
        rows.append(row)
    return rows
