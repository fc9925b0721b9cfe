"""Translation edit rate (Snover et al., 2006) with exactly sacrebleu's counts, in linear time and memory.

Like Tercom, sacrebleu computes edit distance only in a band around the diagonal. But it stores the whole matrix, and
fills it again for each shift that it tries. Here only the band is stored, and a shift recomputes only the rows of the
words that it moves, between the distances from the start and those to the end.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sacrebleu

from sockeye_like.metrics.scores import CorpusMetric, from_sacrebleu, word_splitter

_LONGEST_BLOCK, _FARTHEST_MATCH, _HALF_BAND = 10, 50, 25
#: The round of shifts that brings a line's count to this is dropped, and the search ends.
_MOST_SHIFTS_TRIED = 1000
_INFINITE = 2**30


def ter(tokenize: str) -> CorpusMetric:
    return from_sacrebleu(TER(), word_splitter(tokenize))


def count_edits(words: list[str], reference: list[str]) -> int:
    """Count insertions, deletions, substitutions and shifts. The best shift is made for as long as one helps."""
    if not (words and reference):
        return len(words) + len(reference)
    bands, shifts_made, shifts_left = _bands(len(words), len(reference)), 0, _MOST_SHIFTS_TRIED
    columns = len(reference) + 1
    mirrored = [range(columns - band.stop, columns - band.start) for band in reversed(bands)]
    while True:
        forward = _Matrix(words, reference, bands)
        distance = forward.at(len(words), len(reference))
        shifts = [shift for _, shift in zip(range(shifts_left), _shifts(words, reference, forward), strict=False)]
        if not shifts or not (shifts_left := shifts_left - len(shifts)):
            return shifts_made + distance
        backward, ranked = _Matrix(words[::-1], reference[::-1], mirrored), []
        for shift in set(shifts):
            start, changed = shift.apply(words)
            before, after = forward.row(start, changed), backward.row(len(words) - start - len(changed))
            ranked.append((min(map(sum, zip(before, reversed(after), strict=True))), -shift.length, shift))
        least, _, shift = min(ranked)
        if least >= distance:
            return shifts_made + distance
        start, changed = shift.apply(words)
        words, shifts_made = [*words[:start], *changed, *words[start + len(changed) :]], shifts_made + 1


class TER(sacrebleu.TER):
    def _compute_segment_statistics(self, hypothesis: str, ref_kwargs: dict[str, Any]) -> list[float]:
        references = ref_kwargs["ref_words"]
        edits = min(count_edits(hypothesis.split(), reference) for reference in references)
        return [edits, sum(map(len, references)) / len(references)]


class _Shift(NamedTuple):
    """The block of `length` words at `start` moves before the word at `target`."""

    start: int
    length: int
    target: int

    def apply(self, words: list[str]) -> tuple[int, list[str]]:
        """Where the words begin to change, and the new words from there up to the last that changes."""
        end = self.start + self.length
        if self.target < self.start:
            return self.target, words[self.start : end] + words[self.target : self.start]
        # A target inside the block moves it right by as many words.
        stop = self.target if self.target > end else self.target + self.length
        return self.start, words[end:stop] + words[self.start : end]


class _Matrix:
    """Edit distances between the first i words and the first j of the reference, for j in `bands[i]`."""

    def __init__(self, words: Sequence[str], reference: Sequence[str], bands: Sequence[range]) -> None:
        self._reference, self._bands = ["", *reference], bands
        self._rows = [array("i", bands[0])]
        for i, word in enumerate(words, 1):
            self._rows.append(array("i", self._next_row(self._rows[-1], i, word)))

    def at(self, i: int, j: int) -> int:
        return self._rows[i][j - self._bands[i].start] if j in self._bands[i] else _INFINITE

    def row(self, start: int, words: Sequence[str] = ()) -> Sequence[int]:
        """The row after `words`, if they followed the first `start` words."""
        row: Sequence[int] = self._rows[start]
        for i, word in enumerate(words, start + 1):
            row = self._next_row(row, i, word)
        return row

    def _next_row(self, above: Sequence[int], i: int, word: str) -> list[int]:
        band, lead = self._bands[i], self._bands[i - 1].start - self._bands[i].start + 1
        # From one column before the band to its end
        above = [*[_INFINITE] * lead, *above[max(0, -lead) : len(band) + 1 - lead], *[_INFINITE] * len(band)]
        row, cost = [], _INFINITE
        for wanted, diagonal, up in zip(self._reference[band.start : band.stop], above, above[1:], strict=False):
            # Calls of min would take three times as long.
            cost = (up if up < cost else cost) + 1
            if diagonal < cost:
                cost = diagonal if wanted == word else diagonal + 1
            row.append(cost)
        return row


def _bands(length: int, reference_length: int) -> list[range]:
    ratio, columns = reference_length / length, reference_length + 1
    half = math.ceil(ratio / 2 + _HALF_BAND) if ratio / 2 > _HALF_BAND else _HALF_BAND
    middles = (math.floor(i * ratio) for i in range(1, length + 1))
    *inner, last = (range(max(0, middle - half), min(columns, middle + half)) for middle in middles)
    return [range(columns), *inner, range(last.start, columns)]


def _shifts(words: list[str], reference: list[str], distances: _Matrix) -> Iterator[_Shift]:
    """The shifts of blocks that stand nearby in the reference, and have an error in both places."""
    is_wrong, is_missed, ends = _alignment(words, reference, distances)
    for start in (start for start in range(len(words)) if any(is_wrong[start : start + _LONGEST_BLOCK])):
        for match in range(max(0, start - _FARTHEST_MATCH), min(len(reference), start + _FARTHEST_MATCH + 1)):
            if words[start] != reference[match]:
                continue
            for length in range(1, min(_LONGEST_BLOCK, len(words) - start, len(reference) - match) + 1):
                if words[start + length - 1] != reference[match + length - 1]:
                    break
                has_errors = any(is_wrong[start : start + length]) and any(is_missed[match : match + length])
                if has_errors and not start < ends[match + 1] <= start + length:
                    yield from (_Shift(start, length, target) for target in set(ends[match : match + length + 1]))


def _alignment(words: list[str], reference: list[str], distances: _Matrix) -> tuple[list[bool], list[bool], list[int]]:
    """Which words of each side are errors, and for each j how many words go with the reference's first j."""
    i, j = len(words), len(reference)
    is_wrong, is_missed, ends = [True] * i, [True] * j, [0] * (j + 1)
    while j:
        ends[j] = i
        differs = bool(i) and words[i - 1] != reference[j - 1]
        # Ties are broken in this order.
        if i and distances.at(i - 1, j - 1) + differs == distances.at(i, j):
            i, j = i - 1, j - 1
            is_wrong[i] = is_missed[j] = differs
        elif i and distances.at(i - 1, j) + 1 == distances.at(i, j):
            i -= 1
        else:
            j -= 1
    return is_wrong, is_missed, ends
