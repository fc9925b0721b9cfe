"""Finding targets that belong to another source, by a word alignment that is learned from the corpus itself.

A pair scores by how much likelier each side's words are given the other's than by themselves. The limit comes from
the scores of the corpus's own pairs beside those of pairs that are mismatched on purpose.
"""

import functools
import random
import zlib
from collections.abc import Sequence

import numpy as np
import regex
from numpy.typing import NDArray

from sockeye_like.core.languages import IN_WORD, UNSPACED
from sockeye_like.data.corpus import Integers
from sockeye_like.data.text.word_alignment import WordAligner, by_shape
from sockeye_like.tokenizers.splitters import join_marked_subwords

#: A word goes by its first letters, which most of its forms share.
_STEM = regex.compile(rf"({IN_WORD}{{1,5}}){IN_WORD}*+|([{UNSPACED}])")
_IDS, _ITERATIONS = 2**20, 3
#: The beginning of a longer pair is enough. Headings of a word or two are often translated freely.
_MOST_WORDS, _LEAST_WORDS = 40, 3
_LEAST_PAIRS, _PAIRS_FOR_THE_LIMIT, _MISMATCHES = 500, 3000, 4
#: The limit is under this share of the mismatched pairs at most, and is lowered until it costs only so many good ones.
_MOST_FOUND, _MOST_LOST = 0.98, 0.015
#: The estimate of a corpus's misaligned pairs may be too low by this factor.
_MARGIN = 1.25
_LEAST_EVIDENCE = -0.1
#: The share of the target words that a source is expected to explain
_EXPLAINED = 0.6

Pair = tuple[Integers, Integers]


class AlignmentJudge:
    def __init__(self, rows: Sequence[Sequence[str]], most_links: int) -> None:
        """It learns from some of the `rows`. A link joins a source word and a target word of one pair."""
        sample, links = dict[bytes, Pair](), 0
        for pair in filter(None, map(_encoded, random.Random(0).sample(rows, len(rows)))):
            sample[_key(pair)] = pair
            if (links := links + len(pair[0]) * len(pair[1])) > most_links:
                break
        #: None if the corpus is too small or too loose for good and bad pairs to be told apart
        self.limit: float | None = None
        if len(pairs := list(sample.values())) < _LEAST_PAIRS:
            return
        # The mismatched pairs are made of lines that it has not learned from, as no pair is judged by its own counts.
        count = min(len(pairs) // 10, _PAIRS_FOR_THE_LIMIT // _MISMATCHES)
        spare, self._known = pairs[:count], set(map(_key, pairs[count:]))
        learned, reverse = pairs[count:], [(target, source) for source, target in pairs[count:]]
        self._forward, self._backward = (WordAligner.learn(way, _IDS, _IDS, _ITERATIONS) for way in (learned, reverse))
        # Their lengths fit, since lengths are checked anyway.
        spare.sort(key=lambda pair: len(pair[0]))
        mismatched = [
            (spare[place][0], spare[place - shift][1]) for shift in range(1, _MISMATCHES + 1) for place in range(count)
        ]
        self.limit = _limit(self._scores(pairs[:_PAIRS_FOR_THE_LIMIT]), self._scores(mismatched))

    def are_misaligned(self, rows: Sequence[Sequence[str]]) -> list[bool]:
        pairs = {place: pair for place, pair in enumerate(map(_encoded, rows)) if pair}
        verdicts = np.zeros(len(rows), bool)
        verdicts[list(pairs)] = self._scores(list(pairs.values())) < (self.limit or -np.inf)
        return list(verdicts.tolist())

    def _scores(self, pairs: Sequence[Pair]) -> NDArray[np.floating]:
        scores, is_known = np.zeros(len(pairs)), np.array([_key(pair) in self._known for pair in pairs], bool)
        for places, sources, targets in by_shape(pairs):
            known = is_known[places]
            ratios = self._forward.gains(sources, targets, known), self._backward.gains(targets, sources, known)
            words = np.log(_EXPLAINED * np.concatenate(ratios, 1) + 1 - _EXPLAINED)
            scores[places] = words.sum(1) / words.shape[1] ** 0.5
        return scores


def _limit(scores: NDArray[np.floating], mismatched: NDArray[np.floating]) -> float | None:
    if np.median(scores) < np.quantile(mismatched, 0.98):
        return None
    shares = np.linspace(0.5, _MOST_FOUND, 46)
    limits = np.quantile(mismatched, shares)
    below = np.searchsorted(np.sort(scores), limits) / len(scores)
    # Hardly a good pair is below the median of the mismatched ones, so those tell how many the corpus has.
    good_ones = below - shares * below[0] / shares[0] * _MARGIN
    # A pair of unknown words scores 0, which is no reason to drop it.
    return min(float(limits[good_ones <= _MOST_LOST].max()), _LEAST_EVIDENCE)


def _encoded(row: Sequence[str]) -> Pair | None:
    sides = [_STEM.findall(join_marked_subwords(line[: 20 * _MOST_WORDS]).casefold())[:_MOST_WORDS] for line in row[:2]]
    if not all(sides) or max(map(len, sides)) < _LEAST_WORDS:
        return None
    source, target = (np.fromiter(map(_id_of, side), np.int32, len(side)) for side in sides)
    return source, target


@functools.lru_cache(2**16)
def _id_of(stem: tuple[str, str]) -> int:
    """Both sides have the same ids, so that a name or a number is seen to be copied."""
    return zlib.crc32("".join(stem).encode(errors="replace")) % _IDS


def _key(pair: Pair) -> bytes:
    return b"\xff\xff\xff\xff".join(side.tobytes() for side in pair)
