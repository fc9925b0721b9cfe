"""Learning a lexicon from parallel text: IBM model 1 with a preference for the diagonal (Dyer et al., 2013)."""

import collections
import logging
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.errors import UserError
from sockeye_like.data.corpus import Integers, ParallelCorpus
from sockeye_like.data.text.lexicon import Lexicon
from sockeye_like.data.text.tokenizers import Tokenizers

logger = logging.getLogger(__name__)

_ITERATIONS, _TENSION, _UNALIGNED = 5, 4.0, 0.08
#: A link joins a source and a target token of one pair. Past so many, a pair is kept only for a rare source token.
_ENOUGH_LINKS, _ENOUGH_EXAMPLES = 30_000_000, 20
_LEAST_PROBABILITY = 1e-4

#: Pairs of the same two lengths, as (pairs, source tokens) and (pairs, target tokens)
_Group = tuple[Integers, Integers]


def learn_lexicon(chunks: Iterable[ParallelCorpus], tokenizers: Tokenizers, k: int) -> Lexicon:
    """Each token may also be copied. The commonest target tokens go with the end symbol, and so with every line."""
    source, target = (side.vocabulary for side in tokenizers)
    groups, frequencies = _sample(chunks, len(source), len(target))
    if not groups:
        raise UserError("The text has no pair within the model's length limit.")
    words, translations, probabilities = _align(groups, source.special.end, len(target))
    is_likely = (probabilities >= _LEAST_PROBABILITY) & (words != source.special.end)
    common = np.flatnonzero(frequencies)
    rows = np.concatenate((np.arange(len(source)), words[is_likely], np.full(len(common), source.special.end)))
    copies = np.array(target.encode(source.tokens))
    is_likely_other = translations[is_likely] != copies[words[is_likely]]
    ids = np.concatenate((copies, translations[is_likely], common))
    ranks = np.concatenate((np.full(len(source), 2.0), probabilities[is_likely] * is_likely_other, frequencies[common]))
    kept = np.flatnonzero((ranks > 0) & (ids != target.special.unknown))
    kept = kept[np.lexsort((-ranks[kept], rows[kept]))]
    rows, ids = rows[kept], ids[kept]
    columns = np.arange(len(rows)) - rows.searchsorted(rows)
    table = np.zeros((len(source), k), np.int32)
    table[rows[columns < k], columns[columns < k]] = ids[columns < k]
    return Lexicon(table, tokenizers)


def _sample(chunks: Iterable[ParallelCorpus], source_size: int, target_size: int) -> tuple[list[_Group], Integers]:
    """Also counts the target tokens of all pairs."""
    examples, frequencies = np.zeros(source_size, np.int64), np.zeros(target_size, np.int64)
    by_shape, links, total = collections.defaultdict[tuple[int, int], list[_Group]](list), 0, 0
    for chunk in chunks:
        total += len(chunk)
        frequencies += np.bincount(chunk.target.ids[:, 0], minlength=target_size)
        for row in range(len(chunk)):
            source = chunk.source.words(row)
            if links < _ENOUGH_LINKS or examples[source].min() < _ENOUGH_EXAMPLES:
                target = chunk.target.words(row)
                examples[source] += 1
                links += len(source) * len(target)
                # Copies, or each would keep its whole chunk in memory
                by_shape[len(source), len(target)].append((source.copy(), target.copy()))
    logger.info("Aligning %s of %s pairs.", f"{sum(map(len, by_shape.values())):,}", f"{total:,}")
    sides = (zip(*pairs, strict=True) for pairs in by_shape.values())
    return [(np.stack(sources), np.stack(targets)) for sources, targets in sides], frequencies


def _align(groups: list[_Group], nothing: int, target_size: int) -> tuple[Integers, Integers, NDArray[np.floating]]:
    """Each source and target token that share a pair, and p(target | source). `nothing` gives the unaligned tokens."""

    def keys(sources: Integers, targets: Integers) -> Integers:
        sources = np.pad(sources.astype(np.int64), ((0, 0), (0, 1)), constant_values=nothing)
        return sources[:, None, :] * target_size + targets[:, :, None]

    pairs, pending = np.zeros(0, np.int64), list[Integers]()
    for group in groups:
        pending.append(keys(*group).ravel())
        if group is groups[-1] or sum(map(len, pending)) > max(len(pairs), 2**22):
            merged, pending = np.sort(np.concatenate((pairs, *pending))), []
            pairs = merged[np.diff(merged, prepend=-1) > 0]
    words, translations = np.divmod(pairs, target_size)
    places = [pairs.searchsorted(keys(*group)).astype(np.int32) for group in groups]
    probabilities = np.ones(len(pairs))
    for _ in range(_ITERATIONS):
        counts = np.zeros(len(pairs))
        for own in places:
            shares = probabilities[own] * _prior(own.shape[1], own.shape[2] - 1)
            np.add.at(counts, own.ravel(), (shares / shares.sum(2, keepdims=True)).ravel())
        probabilities = counts / np.bincount(words, counts)[words]
    return words, translations, probabilities


def _prior(target_length: int, source_length: int) -> NDArray[np.floating]:
    """For each target position, the chance of coming from each source position, and last from none."""
    rows, columns = ((np.arange(length) + 0.5) / length for length in (target_length, source_length))
    weights = np.exp(-_TENSION * abs(rows[:, None] - columns))
    weights *= (1 - _UNALIGNED) / weights.sum(1, keepdims=True)
    return np.pad(weights, ((0, 0), (0, 1)), constant_values=_UNALIGNED)
