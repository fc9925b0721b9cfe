"""The samples of a prepared corpus that a pretrained model can learn from, plain or augmented."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from sockeye_like.audio.sound import Samples, resampled
from sockeye_like.core.protocols import Batch, Task
from sockeye_like.data.audio.conditions import DRAWS, Conditions
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.corpus import Integers, Sequences
from sockeye_like.data.plan import Lengths
from sockeye_like.families.speech.options import SpeechSettings


class Clip(NamedTuple):
    samples: Samples
    ids: Sequence[int]


#: Lengths within this many frames count as equal. So batches differ from epoch to epoch, and their shapes are few.
FRAME_STEP = 32
TOO_SHORT_FOR_CTC = "with too few frames for CTC to emit their labels"


def steps_for_ctc(labels: Sequences) -> Integers:
    """It needs an encoder frame for each label, and one between repeats."""
    ids, starts, counts = labels.ids[:, 0], labels.starts[:], labels.lengths[:].astype(np.int64)
    repeats = np.flatnonzero(ids[1:] == ids[:-1])
    return np.asarray(counts + repeats.searchsorted(starts + counts - 1) - repeats.searchsorted(starts))


class Batching(Task, Protocol):
    """The task of a model that takes samples."""

    #: What the loss counts for a recording, beside its labels
    added_count: int

    def bounds(self, corpus: SpeechCorpus) -> tuple[Integers, Integers]:
        """The fewest and the most samples that each recording may have."""

    def unusable(self, corpus: SpeechCorpus) -> dict[str, np.ndarray]:
        """For each reason, which recordings it rules out."""

    def batch(self, clips: Sequence[Clip], random: np.random.RandomState | None, fillers: Iterator[Clip]) -> Batch:
        """A training batch gets `random`, and may draw any number of further recordings from `fillers`."""


class UsableSamples:
    def __init__(
        self, corpus: SpeechCorpus, batching: Batching, settings: SpeechSettings, noises: Sequence[Samples]
    ) -> None:
        self._corpus, self._batching, self._settings, self._noises = corpus, batching, settings, noises
        self._least, self._most = batching.bounds(corpus)
        usable, self.dropped = np.ones(len(corpus.lines), bool), dict[str, list[int]]()
        for reason, is_out in batching.unusable(corpus).items():
            self.dropped[reason], usable = corpus.lines[usable & is_out].tolist(), usable & ~is_out
        self._rows = np.flatnonzero(usable)

    @property
    def lengths(self) -> Lengths:
        frames, labels = self._corpus.lengths[self._rows], self._corpus.labels.lengths[self._rows]
        return Lengths(padded=frames + -frames % FRAME_STEP, counted=labels + self._batching.added_count)

    def load(self, examples: Integers) -> Batch:
        return self._batching.batch([self._clip(row) for row in self._rows[examples]], None, iter(()))

    def load_varied(self, examples: Integers, seed: str) -> Batch:
        # RandomState's streams never change, and a resume depends on them.
        random = np.random.RandomState(zlib.crc32(seed.encode()))
        fillers = (self._varied(self._rows[random.randint(len(self._rows))], random) for _ in itertools.count())
        return self._batching.batch([self._varied(row, random) for row in self._rows[examples]], random, fillers)

    def _clip(self, row: int) -> Clip:
        return Clip(self._corpus.features_of(row), self._corpus.labels.words(row).tolist())

    def _varied(self, row: int, random: np.random.RandomState) -> Clip:
        (samples, ids), rate = self._clip(row), self._corpus.description.sample_rate or 0
        if share := self._settings.augmentation.speed_perturbation:
            count = np.clip(
                round(len(samples) / random.uniform(1 - share, 1 + share)), self._least[row], self._most[row]
            )
            samples = np.resize(resampled(samples, len(samples), count), count)
        if self._settings.conditions.flags_in_use:
            conditions = Conditions.draw(self._settings.conditions, random.rand(DRAWS).tolist())
            samples = conditions.applied(samples, rate, self._noises, random)
        return Clip(samples, ids)
