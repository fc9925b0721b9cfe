"""Random CTC posteriors, and what enumerating their paths gives."""

import collections
import itertools
import math

import torch

from sockeye_like.search.ctc import PrefixSearch


def frames(seed, count=5, classes=3):
    return (2 * torch.randn(count, classes, generator=torch.Generator().manual_seed(seed))).log_softmax(1)


def paths_by_text(log_probabilities):
    table, found = log_probabilities.tolist(), collections.defaultdict(dict)
    for path in itertools.product(range(len(table[0])), repeat=len(table)):
        text = tuple(label for label, _ in itertools.groupby(path) if label)
        found[text][path] = math.exp(sum(frame[label] for frame, label in zip(table, path, strict=True)))
    return found


def searched(scores, beam_size=9999, model=None):
    search = PrefixSearch(beam_size, model)
    search.advance(scores)
    emissions, score = search.best(has_ended=True)
    return [emission.label for emission in emissions if emission.label], score
