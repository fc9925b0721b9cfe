"""Searching and aligning one recording's (frames, classes) log-probabilities under CTC. Class 0 is the blank."""

import collections
import heapq
import itertools
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from sockeye_like.search.scoring import Hypothesis, log_add


def ctc_greedy(log_probabilities: Tensor) -> Hypothesis:
    values, path = log_probabilities.max(1)
    return Hypothesis([label for label, _ in itertools.groupby(path.tolist()) if label], float(values.sum()))


def ctc_prefix_search(log_probabilities: Tensor, beam_size: int) -> Hypothesis:
    """Each prefix keeps the mass of its paths that end in a blank, and of those that end in its last label."""
    beam: dict[tuple[int, ...], list[float]] = {(): [0.0, -math.inf]}
    likeliest = log_probabilities[:, 1:].topk(min(beam_size, log_probabilities.size(1) - 1)).indices + 1
    for frame, labels in zip(log_probabilities.double().numpy(force=True), likeliest.tolist(), strict=True):
        grown = collections.defaultdict[tuple[int, ...], list[float]](lambda: [-math.inf, -math.inf])
        for prefix, (in_blank, in_label) in beam.items():
            both, same = log_add(in_blank, in_label), grown[prefix]
            same[0] = both + frame[0]
            if prefix:
                same[1] = log_add(same[1], in_label + frame[prefix[-1]])
            for label in labels:
                longer = grown[(*prefix, label)]
                longer[1] = log_add(longer[1], (in_blank if prefix[-1:] == (label,) else both) + frame[label])
        beam = dict(heapq.nlargest(beam_size, grown.items(), key=lambda entry: log_add(*entry[1])))
    best, masses = next(iter(beam.items()))
    return Hypothesis(list(best), float(log_add(*masses)))


def ctc_spans(log_probabilities: Tensor, labels: Sequence[int]) -> list[tuple[int, int]] | None:
    """The first and the last frame of each label on the likeliest path that spells them, if there is one."""
    states = np.zeros(2 * len(labels) + 1, np.int64)
    states[1::2] = labels
    may_skip = np.zeros(len(states), bool)
    may_skip[3::2] = states[3::2] != states[1:-2:2]
    best, moves = np.where(np.arange(len(states)) == 0, 0, -np.inf), []
    for frame in log_probabilities.numpy(force=True)[:, states]:
        before = np.concatenate(([-np.inf, -np.inf], best))
        ways = np.stack((best, before[1:-1], np.where(may_skip, before[:-2], -np.inf)))
        best = ways.max(0) + frame
        moves.append(ways.argmax(0))
    state = len(states) - 1 - int(best[::-1][:2].argmax())
    if best[state] == -np.inf:
        return None
    spans: dict[int, tuple[int, int]] = {}
    for time in reversed(range(len(moves))):
        spans[state] = time, spans.get(state, (time, time))[1]
        state -= int(moves[time][state])
    return [spans[state] for state in range(1, len(states), 2)]
