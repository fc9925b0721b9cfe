"""Finding stretches where one side of a corpus is shifted against the other, by the lengths of the two sides."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.errors import UserError
from sockeye_like.data.corpus import Integers
from sockeye_like.data.disk_array import DiskArray

_MOST_SHIFT = 8
_ROWS_AT_ONCE = 2**18
#: Added to every length, since short lines vary most
_SPARE_LENGTH = 5
#: No single pair counts for more than this difference of log lengths.
_LARGEST_MISFIT = 0.7
#: A shifted stretch has so many rows, so little of its misfit left, and a gain of so many standard errors.
_LEAST_ROWS, _MISFIT_LEFT, _LEAST_SIGNIFICANCE = 30, 0.8, 7
#: Large corpora have a few bad documents. More than this share of a corpus is a mistake in making the files.
_REFUSED_SHARE = 0.1
_LEAST_ROWS_TO_CORRELATE, _LEAST_SPREAD, _LEAST_CORRELATION = 200, 0.15, 0.15

Lengths = Integers | DiskArray


class Shift(NamedTuple):
    start: int
    end: int
    #: How many rows later the second side has what belongs to the first
    offset: int


def check_alignment(
    name: str, first: Lengths, second: Lengths, place: Callable[[int], str], nouns: tuple[str, str]
) -> list[str]:
    """Takes each row's two lengths. Refuses a corpus of which much is shifted, and returns warnings for others.

    `place` names a row, and `nouns` the two sides.
    """
    if not (shifts := sorted(find_shifts(first, second))):
        return _if_unrelated(name, first, second, nouns)
    shift, rows, reached = shifts[0], 0, 0
    for start, end, _ in shifts:
        rows, reached = rows + max(0, end - max(start, reached)), max(end, reached)
    where = f"{abs(shift.offset)} {'later' if shift.offset > 0 else 'earlier'}"
    finding = (
        f"{name}: the sides are out of step from about {place(shift.start)}. Going by their lengths, each {nouns[0]} "
        f"from there belongs to the {nouns[1]} that comes {where}. That holds for about {rows:,} of "
        f"{len(first):,} rows. Look for a missing or extra line there."
    )
    if rows > _REFUSED_SHARE * len(first):
        raise UserError(finding)
    return [finding]


def find_shifts(first: Lengths, second: Lengths) -> Iterator[Shift]:
    """For each offset and each block of rows, the longest stretch whose lengths fit much better with it."""
    for begin in range(0, len(first), _ROWS_AT_ONCE):
        lengths = first[begin : begin + _ROWS_AT_ONCE], second[begin : begin + _ROWS_AT_ONCE]
        left, right = (logs - logs.mean() for logs in map(_logarithms, lengths))
        misfit = np.minimum(abs(right - left), _LARGEST_MISFIT)
        for offset in itertools.chain(range(-_MOST_SHIFT, 0), range(1, _MOST_SHIFT + 1)):
            shifted = np.minimum(abs(np.roll(right, -offset) - left), _LARGEST_MISFIT)
            start, end = _best_stretch((1 + _MISFIT_LEFT) / 2 * misfit - shifted)
            if end - start < _LEAST_ROWS or shifted[start:end].sum() > _MISFIT_LEFT * misfit[start:end].sum():
                continue
            gains = (misfit - shifted)[start:end]
            # In a dialogue or a story, one row's second side is the next row's first.
            is_chain = np.mean((np.roll(lengths[1], -offset) == lengths[0])[start:end]) > 0.8
            if gains.sum() > _LEAST_SIGNIFICANCE * gains.std() * np.sqrt(end - start) and not is_chain:
                yield Shift(begin + start, begin + end, offset)


def _best_stretch(gains: NDArray[np.float32]) -> tuple[int, int]:
    totals = np.concatenate(([0], np.cumsum(gains, dtype=np.float64)))
    end = int(np.argmax(totals - np.minimum.accumulate(totals)))
    return int(np.argmin(totals[: end + 1])), end


def _if_unrelated(name: str, first: Lengths, second: Lengths, nouns: tuple[str, str]) -> list[str]:
    """It is only a warning, since the length of a summary or an answer need not follow that of its input."""
    sides = [_logarithms(side[:: len(side) // _ROWS_AT_ONCE + 1]) for side in (first, second)]
    if len(first) < _LEAST_ROWS_TO_CORRELATE or min(side.std() for side in sides) < _LEAST_SPREAD:
        return []
    if (correlation := np.asarray(np.corrcoef(sides))[0, 1]) > _LEAST_CORRELATION:
        return []
    return [
        f"{name}: the length of a {nouns[1]} has nothing to do with that of its {nouns[0]} (correlation "
        f"{correlation:.2f}). Check that the two sides are in the same order."
    ]


def _logarithms(lengths: Integers) -> NDArray[np.float32]:
    return np.log(lengths.astype(np.float32) + _SPARE_LENGTH)
