"""The n-gram model of label sequences that CTC-CRF is trained beside, as a deterministic automaton."""

import io
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.errors import UserError
from sockeye_like.data.corpus import Integers, Sequences

LABEL_NGRAM_NAME = "labels.npz"

Probabilities = NDArray[np.float64]


@dataclass(frozen=True)
class LabelNgram:
    """A state is a history that the transcripts hold. State 0 is the start, and label 0, the blank, means the end."""

    #: (states,): the label that leads into each
    last: Integers
    #: (states, classes): the state after each label
    following: Integers
    #: (states, classes), with any smoothing folded in: arcs for backing off would count a sequence twice
    probabilities: Probabilities

    def allows(self, labels: Iterable[int]) -> bool:
        state = 0
        for label in (*labels, 0):
            if not self.probabilities[state, label]:
                return False
            state = self.following[state, label]
        return True

    def to_bytes(self) -> bytes:
        content = io.BytesIO()
        np.savez_compressed(content, **vars(self))
        return content.getvalue()

    @classmethod
    def read(cls, folder: Path) -> "LabelNgram":
        try:
            with np.load(folder / LABEL_NGRAM_NAME, allow_pickle=False) as arrays:
                return cls(**arrays)
        except PermissionError as error:
            raise UserError(f"Cannot read {folder / LABEL_NGRAM_NAME}: {error.strerror}.") from error
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"{folder / LABEL_NGRAM_NAME} is missing or damaged. Copy it again.") from error


class TooManyStates(Exception):
    def __init__(self, order: int, states: int) -> None:
        self.order, self.states = order, states


def estimate(transcripts: Sequences, classes: int, order: int, smoothed: bool, most_states: int) -> LabelNgram:
    """Counts the distinct transcripts. If `smoothed`, the frequencies are interpolated by Witten and Bell's rule."""
    if classes > most_states:
        raise TooManyStates(1, classes)
    previous, coming, labels_before = _places(transcripts)
    uniform = np.full((1, classes), 1 / classes)
    unigram = _distributions(np.zeros_like(coming), coming, uniform, smoothed).repeat(classes, 0)
    # CTC must know the last label under any order, so each label is a state.
    last = np.arange(classes)
    following = np.tile(last, (classes, 1))
    probabilities = _distributions(previous, coming, unigram, smoothed) if order > 1 else unigram
    states = previous.copy()
    for depth in range(2, order):
        deep = np.flatnonzero(labels_before >= depth - 1)
        histories, indices = np.unique(states[deep] * classes + previous[deep - depth + 1], return_inverse=True)
        if len(last) + len(histories) > most_states:
            raise TooManyStates(depth + 1, len(last) + len(histories))
        shorter = histories // classes
        following[states[deep - 1], previous[deep]] = len(last) + indices
        states[deep] = len(last) + indices
        longer = _distributions(indices, coming[deep], probabilities[shorter], smoothed)
        last, following = np.concatenate((last, last[shorter])), np.concatenate((following, following[shorter]))
        probabilities = np.concatenate((probabilities, longer))
    return LabelNgram(last, following, probabilities)


def _places(transcripts: Sequences) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """For each label and each end: the symbol before it, itself, and the number of labels before it."""
    ids, spans = transcripts.ids[:, 0], zip(transcripts.starts[:], transcripts.lengths[:], strict=True)
    distinct = dict.fromkeys(
        np.pad(ids[start : start + size], (0, 1)).astype(np.int64).tobytes() for start, size in spans
    )
    coming = np.frombuffer(b"".join(distinct), np.int64)
    previous, places = np.roll(coming, 1), np.arange(len(coming))
    return previous, coming, places - np.maximum.accumulate(np.where(previous == 0, places, 0))


def _distributions(states: Integers, labels: Integers, lower: Probabilities, smoothed: bool) -> Probabilities:
    counts = np.bincount(states * lower.shape[1] + labels, minlength=lower.size).reshape(lower.shape)
    weights = counts + smoothed * np.count_nonzero(counts, 1, keepdims=True).clip(min=1) * lower
    return np.asarray(weights / weights.sum(1, keepdims=True).clip(min=1e-30))
