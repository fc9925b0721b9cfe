"""Which recordings of a prepared corpus a model can learn from, and loading their samples, plain or augmented."""

import abc
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from sockeye_like.audio.sound import Samples, resampled
from sockeye_like.core.protocols import Batch, Loss
from sockeye_like.data.audio.conditions import DRAWS, Conditions
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.batching import Lengths
from sockeye_like.data.corpus import Integers, Sequences
from sockeye_like.families.speech.options import SpeechSettings

#: Lengths within this many frames count as equal. So batches differ from epoch to epoch, and their shapes are few.
FRAME_STEP = 32
TOO_SHORT_FOR_CTC = "with too few frames for CTC to emit their labels"

#: For each reason, which recordings of a corpus it rules out
Unusable = Mapping[str, NDArray[np.bool_]]


class Clip(NamedTuple):
    samples: Samples
    ids: Sequence[int]


def steps_for_ctc(labels: Sequences) -> Integers:
    """The encoder frames that CTC needs for each sequence: one for each label, and one between repeats."""
    ids, starts, counts = labels.ids[:, 0], labels.starts[:], labels.lengths[:].astype(np.int64)
    repeats = np.flatnonzero(ids[1:] == ids[:-1])
    return np.asarray(counts + repeats.searchsorted(starts + counts - 1) - repeats.searchsorted(starts))


class SampleTask(abc.ABC):
    """The `Task` of a model that takes samples. It also collates its batches."""

    model: nn.Module
    #: What the loss counts for a recording beside its labels, by default one end symbol
    added_count = 1

    def bounds(self, corpus: SpeechCorpus) -> tuple[Integers, Integers]:
        """The fewest and the most samples that speed perturbation may give each recording."""
        return np.ones_like(corpus.lengths), np.full_like(corpus.lengths, np.iinfo(corpus.lengths.dtype).max)

    def unusable(self, corpus: SpeechCorpus) -> Unusable:
        return {}

    @abc.abstractmethod
    def collate(self, clips: Sequence[Clip], random: np.random.RandomState | None, extra: Iterator[Clip]) -> Batch:
        """A training batch gets `random`, and may draw any number of further recordings from `extra`."""

    @abc.abstractmethod
    def inputs(self, batch: Any, training: bool) -> tuple[Tensor, ...]: ...

    @abc.abstractmethod
    def loss(self, outputs: Any, batch: Any) -> Loss: ...


class UsableRecordings(abc.ABC):
    """The recordings of a prepared corpus that a model can learn from. A subclass loads them as batches."""

    #: Loads a training batch with augmentation, from a seed. It is None where the task augments its inputs itself.
    load_augmented: Callable[[Integers, str], Batch] | None = None

    def __init__(self, corpus: SpeechCorpus, unusable: Unusable, added_count: int) -> None:
        usable, self.dropped = np.ones(len(corpus.lines), bool), dict[str, list[int]]()
        for reason, is_out in unusable.items():
            self.dropped[reason], usable = corpus.lines[usable & is_out].tolist(), usable & ~is_out
        self.corpus, self.rows = corpus, np.flatnonzero(usable)
        frames, labels = corpus.lengths[self.rows], corpus.labels.lengths[self.rows]
        self.lengths = Lengths(padded=frames + -frames % FRAME_STEP, counted=labels + added_count)

    @abc.abstractmethod
    def load(self, examples: Integers) -> Batch:
        """`examples` are places in `rows`."""


class SampleLoader(UsableRecordings):
    def __init__(
        self, corpus: SpeechCorpus, task: SampleTask, settings: SpeechSettings, noises: Sequence[Samples] = ()
    ) -> None:
        super().__init__(corpus, task.unusable(corpus), task.added_count)
        self._task, self._settings, self._noises = task, settings, noises
        self._least, self._most = task.bounds(corpus)
        self.load_augmented = self._load_augmented

    def load(self, examples: Integers) -> Batch:
        return self._task.collate([self._clip(row) for row in self.rows[examples]], None, iter(()))

    def _load_augmented(self, examples: Integers, seed: str) -> Batch:
        # RandomState's streams never change, and a resume depends on them.
        random = np.random.RandomState(zlib.crc32(seed.encode()))
        extra = (self._augmented(self.rows[random.randint(len(self.rows))], random) for _ in itertools.count())
        return self._task.collate([self._augmented(row, random) for row in self.rows[examples]], random, extra)

    def _clip(self, row: int) -> Clip:
        return Clip(self.corpus.features_of(row), self.corpus.labels.words(row).tolist())

    def _augmented(self, row: int, random: np.random.RandomState) -> Clip:
        (samples, ids), rate = self._clip(row), self.corpus.info.sample_rate or 0
        if share := self._settings.augmentation.speed_perturbation:
            count = np.clip(
                round(len(samples) / random.uniform(1 - share, 1 + share)), self._least[row], self._most[row]
            )
            samples = np.resize(resampled(samples, len(samples), count), count)
        if self._settings.conditions.flags_in_use:
            conditions = Conditions.draw(self._settings.conditions, random.rand(DRAWS).tolist())
            samples = conditions.applied(samples, rate, self._noises, random)
        return Clip(samples, ids)
