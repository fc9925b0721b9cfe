"""Drawing an epoch from several corpora."""

from collections.abc import Sequence

import numpy as np

from sockeye_like.data.corpus import Integers


def mixed_examples(sizes: Sequence[int], weights: Sequence[float], seed: int, epoch: int) -> Integers:
    """About as many as all corpora hold, shared out by weight: of each its whole passes, and a sample for the rest."""
    random, parts = np.random.RandomState(np.random.SeedSequence([seed, epoch, 1]).generate_state(4)), []
    for start, size, weight in zip(np.cumsum(sizes) - sizes, sizes, weights, strict=True):
        own = np.arange(start, start + size, dtype=np.min_scalar_type(sum(sizes)))
        passes, rest = divmod(max(1, round(sum(sizes) * weight / sum(weights))), size)
        parts += [*[own] * passes, random.permutation(own)[:rest]]
    return np.concatenate(parts)
