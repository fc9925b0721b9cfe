"""Where known labels lie in one recording's (frames, classes) log-probabilities under CTC. Class 0 is the blank."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor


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
