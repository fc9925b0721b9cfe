"""Batches of recordings, and which recordings a model can learn from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sockeye_like.audio.features import Features
from sockeye_like.core.protocols import TensorBatch
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.corpus import Integers
from sockeye_like.data.plan import Lengths
from sockeye_like.families.speech.label_ngram import LabelNgram
from sockeye_like.families.speech.options import RecognizerOptions
from sockeye_like.families.speech.waveforms import FRAME_STEP, TOO_SHORT_FOR_CTC, steps_for_ctc


@dataclass(frozen=True)
class SpeechBatch(TensorBatch):
    #: (rows, frames, bins)
    features: Tensor
    lengths: Tensor
    #: The fewest frames that hold each row's labels
    least_lengths: Tensor
    #: The start symbol and the labels, (rows, positions, factors)
    target: Tensor
    label_counts: Tensor
    #: Where the flattened target is not padding, and the label or end symbol that follows each of those places
    places: Tensor
    following: Tensor

    def to(self, device: torch.device) -> Self:
        """Lengths stay on the CPU. They decide the sizes of tensors, and reading them back would wait for a GPU."""
        moved = {name: getattr(self, name) for name in ("features", "target", "places", "following")}
        return replace(self, **{name: tensor.to(device, non_blocking=True) for name, tensor in moved.items()})

    def twice(self) -> Self:
        """All rows, and then all again."""
        doubled = {
            name: torch.cat((tensor, tensor)) for name, tensor in vars(self).items() if isinstance(tensor, Tensor)
        }
        places = torch.cat((self.places, self.places + self.target.size(0) * self.target.size(1)))
        return replace(self, **doubled | {"places": places})


def padded_features(recordings: Sequence[Features]) -> tuple[Tensor, Tensor]:
    lengths = [len(one) for one in recordings]
    features = np.zeros((len(recordings), max(lengths), recordings[0].shape[1]), np.float32)
    for row, one in zip(features, recordings, strict=True):
        row[: len(one)] = one
    return torch.from_numpy(features), torch.tensor(lengths)


class UsableRecordings:
    """Those of a corpus that are long enough for their labels."""

    def __init__(self, corpus: SpeechCorpus, options: RecognizerOptions, strict: LabelNgram | None = None) -> None:
        """`strict` is a model of labels that may rule a transcript out."""
        self._corpus = corpus
        self._least: Integers = np.ones(len(corpus.lengths), np.int64)
        if options.has_ctc:
            self._least = (steps_for_ctc(corpus.labels) - 1) * options.frames_in_one + 1
        usable = corpus.lengths >= self._least
        self.dropped = {TOO_SHORT_FOR_CTC: corpus.lines[~usable].tolist()}
        if strict:
            allowed = np.array([strict.allows(corpus.labels.words(row)) for row in range(len(corpus.labels))])
            self.dropped["that the unsmoothed label model rules out"] = corpus.lines[usable & ~allowed].tolist()
            usable &= allowed
        self._rows = np.flatnonzero(usable)

    @property
    def lengths(self) -> Lengths:
        frames, labels = self._corpus.lengths[self._rows], self._corpus.labels.lengths[self._rows]
        return Lengths(padded=frames + -frames % FRAME_STEP, counted=labels + 1)

    def load(self, examples: Integers) -> SpeechBatch:
        rows, labels, special = self._rows[examples], self._corpus.labels, self._corpus.units.special
        following = labels.padded(rows, special.pad, last=special.end)[:, :, 0].ravel()
        places = labels.places(rows, 1)
        counts = labels.lengths[rows].astype(np.int64)
        arrays = (
            self._least[rows],
            labels.padded(rows, special.pad, first=special.start),
            counts,
            places,
            following[places],
        )
        features = padded_features([self._corpus.features_of(row) for row in rows])
        return SpeechBatch(*features, *map(torch.from_numpy, arrays))
