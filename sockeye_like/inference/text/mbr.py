"""Minimum Bayes risk decoding: of many samples, the one that is most like all of them."""

from collections.abc import Sequence

import fastchrf
import numpy as np

from sockeye_like.core.protocols import Metric


def by_consensus(samples: Sequence[str], source: str, metric: Metric | None) -> list[int]:
    """The place of each different sample, best first. Without a `metric`, by the mean chrF against each sample."""
    different = list(dict.fromkeys(samples))
    if metric:
        sign, count = 1 if metric.higher_is_better else -1, len(samples)
        utilities = [sign * metric.score([text] * count, samples, [source] * count) for text in different]
    else:
        (pairwise,) = fastchrf.pairwise_chrf([different], [different])
        utilities = (np.array(pairwise) @ list(map(samples.count, different))).tolist()
    return [samples.index(different[place]) for place in np.argsort(np.negative(utilities), kind="stable")]
