"""Which recordings of a prepared corpus a model can learn from, and loading their samples, plain or augmented."""

import abc
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from sockeye_like.audio.sound import Samples, resampled
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Batch, Loss
from sockeye_like.data.audio.conditions import DRAWS, Conditions
from sockeye_like.data.audio.languages import count_corpora
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.batching import Examples, Layout, Lengths
from sockeye_like.data.corpus import Integers, Sequences
from sockeye_like.families.speech.options import SpeechSettings

#: Lengths within this many frames count as equal. So batches differ from epoch to epoch, and their shapes are few.
FRAME_STEP = 32
TOO_SHORT_FOR_CTC = "with too few frames for CTC to emit their labels"

#: For each reason, which recordings of a corpus it rules out
Unusable = Mapping[str, NDArray[np.bool_]]


@dataclass(frozen=True)
class Clip:
    """Every worker lays out all clips of a batch by their lengths, and reads only those of its own rows."""

    #: In samples
    length: int
    ids: Sequence[int]
    read: Callable[[], Samples]
    language: str

    @functools.cached_property
    def samples(self) -> Samples:
        return self.read()


#: Yields further recordings in a language, without end.
MoreClips = Callable[[str], Iterator[Clip]]


class SampleRows(NamedTuple):
    #: Whatever `SampleTask.collate` takes
    rows: Sequence[Any]
    #: The samples that each is padded to. A model that hears its padding must get the same in every pass.
    width: int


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
    #: Whether a batch is cheaper where it has only one language
    sorts_by_language = False

    def bounds(self, corpus: SpeechCorpus) -> tuple[Integers, Integers]:
        """The fewest and the most samples that speed perturbation may give each recording."""
        return np.ones_like(corpus.lengths), np.full_like(corpus.lengths, np.iinfo(corpus.lengths.dtype).max)

    def unusable(self, corpus: SpeechCorpus) -> Unusable:
        return {}

    def lay_out(self, clips: Sequence[Clip], random: np.random.RandomState | None, extra: MoreClips) -> SampleRows:
        """A training batch gets `random`, and may draw any number of further recordings from `extra`."""
        return SampleRows(clips, max(clip.length for clip in clips))

    @abc.abstractmethod
    def collate(self, rows: Sequence[Any], width: int) -> Batch:
        """Takes some of the rows that `lay_out` has made, which by default are clips."""

    @abc.abstractmethod
    def inputs(self, batch: Any, training: bool) -> tuple[Tensor, ...]: ...

    @abc.abstractmethod
    def loss(self, outputs: Any, batch: Any) -> Loss: ...


class UsableRecordings(abc.ABC):
    """The recordings of a prepared corpus that a model can learn from. A subclass loads them as batches."""

    def __init__(self, corpus: SpeechCorpus, unusable: Unusable, added_count: int) -> None:
        usable, self.dropped = np.ones(len(corpus.lines), bool), dict[str, list[int]]()
        for reason, is_out in unusable.items():
            self.dropped[reason], usable = corpus.lines[usable & is_out].tolist(), usable & ~is_out
        self.corpus, self.rows = corpus, np.flatnonzero(usable)
        frames, labels = corpus.lengths[self.rows], corpus.labels.lengths[self.rows]
        self.lengths = Lengths(padded=frames + -frames % FRAME_STEP, counted=labels + added_count)

    def mixer(self, weights: Sequence[float]) -> Callable[[int, int], Integers] | None:
        """From a seed and an epoch to its examples, of which each manifest has its weight's share."""
        if not weights:
            return None
        corpora = np.array([group.corpus for group in self.corpus.groups])[self.corpus.group_numbers[self.rows]]
        sizes = np.bincount(corpora, minlength=count_corpora(self.corpus.groups)).tolist()
        if len(weights) != len(sizes):
            raise UserError(f"--corpus-weights needs one weight for each of the {len(sizes)} manifests.")
        if 0 in sizes:
            raise UserError(f"--corpus-weights: no recording of manifest {sizes.index(0) + 1} is left to train on.")
        return Examples(sizes, weights, lambda _: self.lengths, self.load).mixed

    @abc.abstractmethod
    def lay_out(self, examples: Integers, seed: str | None) -> Layout:
        """`examples` are places in `rows`. Only a training batch has a `seed`."""

    def load(self, examples: Integers) -> Batch:
        return self.lay_out(examples, None).load_rows(np.arange(len(examples)))


class SampleLoader(UsableRecordings):
    def __init__(
        self, corpus: SpeechCorpus, task: SampleTask, settings: SpeechSettings, noises: Sequence[Samples] = ()
    ) -> None:
        super().__init__(corpus, task.unusable(corpus), task.added_count)
        self._task, self._settings, self._noises = task, settings, noises
        self._least, self._most = task.bounds(corpus)
        places = np.array([[*corpus.languages, ""].index(group.language) for group in corpus.groups])
        languages, padded = places[corpus.group_numbers[self.rows]], self.lengths.padded
        self._rows_in = {code: self.rows[languages == place] for place, code in enumerate([*corpus.languages, ""])}
        if task.sorts_by_language:
            self.lengths = replace(self.lengths, sort_key=languages * (int(padded.max(initial=0)) + 1) + padded)

    def lay_out(self, examples: Integers, seed: str | None) -> Layout:
        random = random_state(seed or "")

        def extra(language: str) -> Iterator[Clip]:
            rows = self._rows_in[language]
            return (self._augmented(rows[random.randint(len(rows))], random) for _ in itertools.count())

        clips = [self._clip(row) if seed is None else self._augmented(row, random) for row in self.rows[examples]]
        rows, width = self._task.lay_out(clips, None if seed is None else random, extra)
        frames = np.full(len(rows), -(-width // self.corpus.info.bins))
        return Layout(frames, lambda places: self._task.collate([rows[place] for place in places], width))

    def _clip(self, row: int) -> Clip:
        length = int(self.corpus.lengths[row]) * self.corpus.info.bins
        ids, language = self.corpus.labels.words(row).tolist(), self.corpus.language_of(row)
        return Clip(length, ids, lambda: self.corpus.features_of(row), language)

    def _augmented(self, row: int, random: np.random.RandomState) -> Clip:
        plain, options = self._clip(row), self._settings.conditions
        count, seed = plain.length, random.randint(2**31) if options.flags_in_use else None
        if share := self._settings.augmentation.speed_perturbation:
            count = int(np.clip(round(count / random.uniform(1 - share, 1 + share)), self._least[row], self._most[row]))

        def read() -> Samples:
            samples = np.resize(resampled(plain.samples, plain.length, count), count) if share else plain.samples
            if seed is None:
                return samples
            chance = np.random.RandomState(seed)
            conditions = Conditions.draw(options, chance.rand(DRAWS).tolist())
            return conditions.applied(samples, self.corpus.info.sample_rate or 0, self._noises, chance)

        return Clip(count, plain.ids, read, plain.language)


def random_state(seed: str) -> np.random.RandomState:
    """RandomState's streams never change, and a resume depends on them."""
    return np.random.RandomState(zlib.crc32(seed.encode()))
