"""Searching one recording with a transducer. Class 0 is the blank."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from sockeye_like.search.scoring import log_add

#: Without a limit, a model whose blank is never likely would stay on one frame for ever.
MOST_LABELS_A_FRAME = 5

#: From a frame's number and some label sequences to (sequences, classes) log-probabilities
Joint = Callable[[int, Sequence[tuple[int, ...]]], Tensor]


class Path(NamedTuple):
    log_probability: float
    labels: tuple[int, ...]
    #: Where each label was emitted, on the likeliest of the alignments that were merged
    frames: tuple[int, ...]


def transducer_greedy(joint: Joint, frames: int) -> Path:
    total, labels, times = 0.0, tuple[int, ...](), tuple[int, ...]()
    for frame in range(frames):
        for emitted in range(MOST_LABELS_A_FRAME + 1):
            (choices,) = joint(frame, [labels])
            label = int(choices.argmax()) if emitted < MOST_LABELS_A_FRAME else 0
            total += float(choices[label])
            if not label:
                break
            labels, times = (*labels, label), (*times, frame)
    return Path(total, labels, times)


def transducer_beam(joint: Joint, frames: int, beam_size: int) -> list[Path]:
    """Best first."""
    beam = [Path(0.0, (), ())]
    for frame in range(frames):
        done: dict[tuple[int, ...], Path] = {}
        for _ in range(MOST_LABELS_A_FRAME + 1):
            choices = joint(frame, [path.labels for path in beam])
            for path, blank in zip(beam, choices[:, 0].tolist(), strict=True):
                _merge(done, path._replace(log_probability=path.log_probability + blank))
            # What is already less likely than a full beam's last can only fall further.
            scores = heapq.nlargest(beam_size, (path.log_probability for path in done.values()))
            floor = scores[-1] if len(scores) == beam_size else -math.inf
            values, labels = choices[:, 1:].topk(min(beam_size, choices.size(1) - 1))
            longer = (
                Path(path.log_probability + value, (*path.labels, label + 1), (*path.frames, frame))
                for path, own_values, own_labels in zip(beam, values.tolist(), labels.tolist(), strict=True)
                for value, label in zip(own_values, own_labels, strict=True)
                if path.log_probability + value > floor
            )
            if not (beam := heapq.nlargest(beam_size, longer)):
                break
        beam = heapq.nlargest(beam_size, done.values())
    return beam


def _merge(done: dict[tuple[int, ...], Path], path: Path) -> None:
    if other := done.get(path.labels):
        path = max(path, other)._replace(log_probability=log_add(path.log_probability, other.log_probability))
    done[path.labels] = path
