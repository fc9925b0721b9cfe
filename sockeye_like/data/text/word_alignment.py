"""Word alignment by IBM model 1, with a prior that favors the diagonal as fast_align's does (Dyer et al., 2013)."""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sockeye_like.data.corpus import Integers

_TENSION, _UNALIGNED = 4.0, 0.08
#: For two words that have never shared a pair
_UNSEEN = 1e-9
#: Counts that are added: to each word, to a source word for giving any word, and for giving itself
_IF_NEW, _SPARE, _COPIED = 0.5, 1.0, 0.2


@dataclass(frozen=True)
class WordAligner:
    #: Sorted: each source id times `target_size`, plus each target id that has shared a pair with it
    keys: Integers
    #: For each of those, p(target | source)
    probabilities: NDArray[np.floating]
    #: The source id that gives the unaligned words
    nothing: int
    target_size: int
    #: How often those probabilities link each of the keys' two words
    counts: NDArray[np.floating]
    #: How many target words each source id has given, and how often each target id has come
    given: NDArray[np.floating]
    frequencies: NDArray[np.floating]

    @classmethod
    def learn(
        cls, pairs: Iterable[tuple[Integers, Integers]], nothing: int, target_size: int, iterations: int = 5
    ) -> "WordAligner":
        groups = [(sources, targets) for _, sources, targets in by_shape(list(pairs))]
        keys, pending = np.zeros(0, np.int64), list[Integers]()
        for group in groups:
            pending.append(_keys(*group, nothing, target_size).ravel())
            if group is groups[-1] or sum(map(len, pending)) > max(len(keys), 2**22):
                merged, pending = np.sort(np.concatenate((keys, *pending))), []
                keys = merged[np.diff(merged, prepend=-1) > 0]
        places = [_search(keys, _keys(*group, nothing, target_size)).astype(np.int32) for group in groups]
        words, probabilities = keys // target_size, np.ones(len(keys))

        def expected(probabilities: NDArray[np.floating]) -> NDArray[np.floating]:
            counts = np.zeros(len(keys))
            for links in places:
                np.add.at(counts, links.ravel(), _posteriors(probabilities[links]).ravel())
            return counts

        counts = expected(probabilities)
        for _ in range(iterations):
            probabilities = counts / np.bincount(words, counts)[words]
            counts = expected(probabilities)
        given = np.bincount(words, counts, nothing + 1).astype(float)
        frequencies = np.bincount(keys % target_size, counts, target_size).astype(float)
        return cls(keys, probabilities, nothing, target_size, counts, given, frequencies)

    def entries(self) -> tuple[Integers, Integers, NDArray[np.floating]]:
        """Source ids, target ids and their probabilities."""
        return *np.divmod(self.keys, self.target_size), self.probabilities

    def align(self, source: Integers, target: Integers) -> NDArray[np.floating]:
        """For each target word, the chance that it comes from each source word, and last from none."""
        return np.asarray(_posteriors(self._looked_up(source[None], target[None])[0])[0])

    def gains(self, sources: Integers, targets: Integers, is_known: NDArray[np.bool_]) -> NDArray[np.floating]:
        """For pairs of the same two lengths: how many times likelier each target word is given its source than alone.

        A pair that it has learned from, as `is_known` tells, is judged without its own counts.
        """
        (probabilities, counts), is_learned = self._looked_up(sources, targets), is_known[:, None, None]
        same_sources, same_targets = (1.0 * (side[:, :, None] == side[:, None]) for side in (sources, targets))
        contributed = _posteriors(probabilities)[:, :, :-1] @ same_sources * is_learned
        counts = (counts[:, :, :-1] - same_targets @ contributed).clip(min=0)
        totals = (self.given[sources][:, None] - contributed.sum(1, keepdims=True)).clip(min=0)
        seen = self.frequencies[targets][:, :, None] - same_targets.sum(2, keepdims=True) * is_learned
        alone = (seen.clip(min=0) + _IF_NEW) / self._words
        given = (counts + _SPARE * alone + _COPIED * (sources[:, None] == targets[:, :, None])) / (totals + _SPARE)
        prior = _prior(targets.shape[1], sources.shape[1])[:, :-1] / (1 - _UNALIGNED)
        return np.asarray((given / alone * prior).sum(2))

    @functools.cached_property
    def _words(self) -> float:
        return float(self.frequencies.sum())

    def _looked_up(self, sources: Integers, targets: Integers) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        wanted = _keys(sources, targets, self.nothing, self.target_size)
        places = _search(self.keys, wanted).clip(max=len(self.keys) - 1)
        is_seen = self.keys[places] == wanted
        return np.where(is_seen, self.probabilities[places], _UNSEEN), self.counts[places] * is_seen


def by_shape(pairs: Sequence[tuple[Integers, Integers]]) -> Iterator[tuple[Integers, Integers, Integers]]:
    """The places, the sources and the targets of the pairs that have the same two lengths."""
    groups = collections.defaultdict[tuple[int, int], list[int]](list)
    for place, (source, target) in enumerate(pairs):
        groups[len(source), len(target)].append(place)
    for places in groups.values():
        sources, targets = (np.array([pairs[place][side] for place in places]) for side in (0, 1))
        yield np.array(places), sources, targets


def _keys(sources: Integers, targets: Integers, nothing: int, target_size: int) -> Integers:
    """From pairs of the same two lengths to (pairs, target words, source words and nothing)."""
    sources = np.pad(sources.astype(np.int64), ((0, 0), (0, 1)), constant_values=nothing)
    return sources[:, None, :] * target_size + targets[:, :, None]


def _search(keys: Integers, wanted: Integers) -> Integers:
    """``searchsorted`` in half the time: sorted queries stay in the cache, and common words are looked up once."""
    distinct, inverse = np.unique(wanted, return_inverse=True)
    return np.asarray(keys.searchsorted(distinct)[inverse].reshape(wanted.shape))


def _posteriors(probabilities: NDArray[np.floating]) -> NDArray[np.floating]:
    shares = probabilities * _prior(probabilities.shape[1], probabilities.shape[2] - 1)
    return np.asarray(shares / shares.sum(2, keepdims=True))


@functools.lru_cache(2**11)
def _prior(targets: int, sources: int) -> NDArray[np.floating]:
    rows, columns = ((np.arange(size) + 0.5) / size for size in (targets, sources))
    prior = np.exp(-_TENSION * abs(rows[:, None] - columns))
    prior *= (1 - _UNALIGNED) / prior.sum(1, keepdims=True)
    return np.pad(prior, ((0, 0), (0, 1)), constant_values=_UNALIGNED)
