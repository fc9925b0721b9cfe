"""Forced alignment: the frames of given labels, by CTC's posteriors or by a decoder's attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: Only this many states around the best are followed, so that time and memory grow with the frames alone.
_BAND = 4096

#: Each label's first and last frame
Spans = list[tuple[int, int]]


def ctc_spans(log_probabilities: NDArray[Any], labels: Sequence[int]) -> Spans | None:
    """The spans on the likeliest path through (frames, classes), or None if there is no path. Class 0 is the blank."""
    states = np.zeros(2 * len(labels) + 1, np.int64)
    states[1::2] = labels
    skipping = np.full(len(states), -np.inf)
    skipping[3::2][states[3::2] != states[1:-2:2]] = 0
    # The frames that the labels from each state on still need
    needed = np.cumsum(np.where(np.arange(len(states)) % 2, 1 + np.isinf(skipping), 0)[::-1])[::-1]
    width, low, lows, moves = min(_BAND, len(states)), 0, [], []
    best = np.full(len(states) + 2, -np.inf)
    best[2] = 0
    for time, frame in enumerate(log_probabilities):
        band = slice(low, low + width)
        stay, step, skip = best[low + 2 : low + width + 2], best[low + 1 : low + width + 1], best[band] + skipping[band]
        scores = np.maximum(np.maximum(stay, step), skip)
        moves.append(np.packbits((scores > stay, skip > step), 1))
        lows.append(low)
        best[low : low + 2], best[low + 2 : low + width + 2] = -np.inf, scores + frame[states[band]]
        if width < len(states):
            can_end = needed[band] < len(log_probabilities) - time
            center = low + int(np.where(can_end, best[low + 2 : low + width + 2], -np.inf).argmax())
            low = min(max(low, center - width // 2), len(states) - width)
    state = len(states) - 1 - int(best[::-1][:2].argmax())
    if best[state + 2] == -np.inf:
        return None
    spans: dict[int, tuple[int, int]] = {}
    for time in reversed(range(len(moves))):
        spans[state] = time, spans.get(state, (time, time))[1]
        byte, bit = divmod(state - lows[time], 8)
        has_moved, has_skipped = (moves[time][:, byte] >> 7 - bit & 1).tolist()
        state -= has_moved * (1 + has_skipped)
    return [spans[state] for state in range(1, len(states), 2)]


def attention_spans(scores: NDArray[Any]) -> Spans:
    """Dynamic time warping through (labels, frames) scores. Each frame goes to one label, and they keep their order."""
    count, frames = scores.shape
    if count > frames:
        return [(place * frames // count,) * 2 for place in range(count)]
    best, moves = np.where(np.arange(count) == 0, scores[:, 0], -np.inf), np.zeros((frames, count), bool)
    for frame in range(1, frames):
        before = np.concatenate(([-np.inf], best[:-1]))
        moves[frame] = before > best
        best = np.maximum(before, best) + scores[:, frame]
    label, starts = count - 1, [frames]
    for frame in reversed(range(1, frames)):
        if moves[frame, label]:
            label, starts = label - 1, [frame, *starts]
    return [(start, end - 1) for start, end in zip([0, *starts], starts, strict=False)]
