"""Word alignment by IBM model 1, with a prior that favors the diagonal as fast_align's does (Dyer et al., 2013)."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sockeye_like.data.corpus import Integers

_ITERATIONS, _TENSION, _UNALIGNED = 5, 4.0, 0.08
#: For two words that have never shared a pair
_UNSEEN = 1e-9


@dataclass(frozen=True)
class WordAligner:
    #: Sorted: each source id times `target_size`, plus each target id that has shared a pair with it
    keys: Integers
    #: For each of those, p(target | source)
    probabilities: NDArray[np.floating]
    #: The source id that gives the unaligned words
    nothing: int
    target_size: int

    @classmethod
    def learn(cls, pairs: Iterable[tuple[Integers, Integers]], nothing: int, target_size: int) -> "WordAligner":
        by_shape = collections.defaultdict[tuple[int, int], list[tuple[Integers, Integers]]](list)
        for source, target in pairs:
            by_shape[len(source), len(target)].append((source, target))
        groups = [list(map(np.stack, zip(*group, strict=True))) for group in by_shape.values()]
        keys, pending = np.zeros(0, np.int64), list[Integers]()
        for group in groups:
            pending.append(_keys(group[0], group[1], nothing, target_size).ravel())
            if group is groups[-1] or sum(map(len, pending)) > max(len(keys), 2**22):
                merged, pending = np.sort(np.concatenate((keys, *pending))), []
                keys = merged[np.diff(merged, prepend=-1) > 0]
        places = [
            keys.searchsorted(_keys(group[0], group[1], nothing, target_size)).astype(np.int32) for group in groups
        ]
        words, probabilities = keys // target_size, np.ones(len(keys))
        for _ in range(_ITERATIONS):
            counts = np.zeros(len(keys))
            for links in places:
                np.add.at(counts, links.ravel(), _posteriors(probabilities[links]).ravel())
            probabilities = counts / np.bincount(words, counts)[words]
        return cls(keys, probabilities, nothing, target_size)

    def entries(self) -> tuple[Integers, Integers, NDArray[np.floating]]:
        """Source ids, target ids and their probabilities."""
        return *np.divmod(self.keys, self.target_size), self.probabilities

    def align(self, source: Integers, target: Integers) -> NDArray[np.floating]:
        """For each target word, the chance that it comes from each source word, and last from none."""
        wanted = _keys(source[None], target[None], self.nothing, self.target_size)
        places = self.keys.searchsorted(wanted).clip(max=len(self.keys) - 1)
        return np.asarray(_posteriors(np.where(self.keys[places] == wanted, self.probabilities[places], _UNSEEN))[0])


def _keys(sources: Integers, targets: Integers, nothing: int, target_size: int) -> Integers:
    """From pairs of the same two lengths to (pairs, target words, source words and nothing)."""
    sources = np.pad(sources.astype(np.int64), ((0, 0), (0, 1)), constant_values=nothing)
    return sources[:, None, :] * target_size + targets[:, :, None]


def _posteriors(probabilities: NDArray[np.floating]) -> NDArray[np.floating]:
    rows, columns = ((np.arange(size) + 0.5) / size for size in (probabilities.shape[1], probabilities.shape[2] - 1))
    prior = np.exp(-_TENSION * abs(rows[:, None] - columns))
    prior *= (1 - _UNALIGNED) / prior.sum(1, keepdims=True)
    shares = probabilities * np.pad(prior, ((0, 0), (0, 1)), constant_values=_UNALIGNED)
    return np.asarray(shares / shares.sum(2, keepdims=True))
