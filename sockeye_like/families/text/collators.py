"""Batches of sentence pairs, with the symbols that a model expects around each."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sockeye_like.core.protocols import TensorBatch
from sockeye_like.data.batching import Layout, Lengths, key_of_both_sides
from sockeye_like.data.corpus import Integers, ParallelCorpus, Sequences
from sockeye_like.data.packing import packed_rows, row_widths
from sockeye_like.tokenizers.splitters import SubwordSampler
from sockeye_like.tokenizers.tokenizer import Frame, Tokenizers
from sockeye_like.tokenizers.vocabulary import SpecialIds

_ALL = slice(None)


@dataclass(frozen=True)
class PairBatch(TensorBatch):
    #: Tokens and the end symbol, (rows, positions, factors)
    source: Tensor
    #: The start symbol or the tag, and tokens, (rows, positions, factors)
    target: Tensor
    #: Where the flattened target has a label. Found here, since on a GPU finding them would wait for the device.
    places: Tensor
    #: (factors, places): what follows each of those places
    labels: Tensor


@dataclass(frozen=True)
class PackedBatch(PairBatch):
    """Each row holds several pairs, end to end."""

    #: (rows, positions): each token's place in its sentence. Padding counts to the last sentence.
    source_positions: Tensor
    target_positions: Tensor


@dataclass(frozen=True)
class PreferenceBatch(PairBatch):
    """After the rows of the pairs come those of their rejected targets. `places` and `labels` are the former's."""

    rejected_places: Tensor
    rejected_labels: Tensor
    #: For each of the labels, and then of the rejected ones: its pair
    pairs: Tensor
    #: (pairs,)
    has_rejected: Tensor
    #: The mean number of labels of a pair, in the whole batch that these rows belong to
    tokens_a_pair: Tensor


class Padding(NamedTuple):
    source_id: int
    #: The most positions that a row may have
    most: int | None = None


class Collator(Protocol):
    """How a kind of model is given its sentences."""

    @property
    def is_tagged(self) -> bool:
        """Whether each target begins with a tag, which takes the place of the start symbol."""

    @property
    def start(self) -> Sequence[int]:
        """What the decoder is given before it has a choice."""

    def padded_source(self, source: Sequences, rows: Integers) -> Tensor:
        """A batch of sources, for decoding."""

    def batch(self, corpus: ParallelCorpus, rows: Integers, text_only: bool = False) -> PairBatch:
        """With `text_only`, the labels are what a search chooses: the target's tokens and one end symbol."""

    def lengths(self, corpus: ParallelCorpus, rows: Integers | slice = _ALL) -> Lengths: ...


@dataclass(frozen=True)
class NativeCollator:
    """The `Collator` of native models and Sockeye's."""

    source: SpecialIds
    target: SpecialIds
    is_tagged: bool = False

    @classmethod
    def of(cls, tokenizers: Tokenizers, is_tagged: bool) -> "NativeCollator":
        return cls(tokenizers.source.special, tokenizers.target.special, is_tagged)

    @property
    def start(self) -> list[int]:
        return [self.target.start]

    def padded_source(self, source: Sequences, rows: Integers) -> Tensor:
        return torch.from_numpy(source.padded(rows, self.source.pad, last=self.source.end))

    def batch(self, corpus: ParallelCorpus, rows: Integers, text_only: bool = False) -> PairBatch:
        start = None if self.is_tagged else self.target.start
        whole = corpus.target.padded(rows, self.target.pad, start, self.target.end)
        # Factors lag their words by a step, so that each is predicted with its word known.
        whole[:, 1:, 1:] = whole[:, :-1, 1:].copy()
        places = corpus.target.places(rows, 0 if self.is_tagged else 1)
        return _pair_batch(self.padded_source(corpus.source, rows), whole, places)

    def lengths(self, corpus: ParallelCorpus, rows: Integers | slice = _ALL) -> Lengths:
        """They count the end symbol, and have the smallest type, since NumPy sorts 16 bits or fewer in linear time."""
        sides = corpus.source.lengths[rows], corpus.target.lengths[rows]
        small = np.min_scalar_type(max(int(lengths.max()) for lengths in sides) + 1)
        source = sides[0].astype(small) + small.type(1)
        target = sides[1].astype(small) + small.type(not self.is_tagged)
        return Lengths(padded=np.maximum(source, target), counted=target)


@dataclass(frozen=True)
class HfCollator:
    """The ids are transformers' own. A decoder-only model gets each pair as one row, and only the target counts."""

    #: A frame for each corpus, or one for all
    frames: Sequence[Frame]
    has_encoder: bool
    #: How many pairs each corpus has
    corpus_sizes: Sequence[int] = ()
    is_tagged: bool = False

    @property
    def start(self) -> Sequence[int]:
        return self.frames[0].before_target

    def padded_source(self, source: Sequences, rows: Integers) -> Tensor:
        lines = self._sources(source, rows)
        if self.has_encoder:
            return torch.from_numpy(_padded(lines, -1))
        return torch.from_numpy(_padded([line[::-1] for line in lines], -1)).flip(1)

    def batch(self, corpus: ParallelCorpus, rows: Integers, text_only: bool = False) -> PairBatch:
        sources, frames = self._sources(corpus.source, rows), self._frames_of(rows)
        prompts = [[] for _ in rows] if self.has_encoder else sources
        lines = [
            [*prompt, *frame.before_target, *corpus.target.words(row).tolist(), *frame.after_target]
            for prompt, frame, row in zip(prompts, frames, rows, strict=True)
        ]
        # No real token sees what follows it, so any id may pad.
        whole = _padded(lines, frames[0].after_target[0])
        has_label = np.zeros((len(rows), whole.shape[1] - 1), bool)
        for labeled, line, prompt, frame in zip(has_label, lines, prompts, frames, strict=True):
            forced, trailing = (len(frame.before_target) - 1, len(frame.after_target) - 1) if text_only else (0, 0)
            labeled[len(prompt) + forced : len(line) - 1 - trailing] = True
        source = _padded(sources if self.has_encoder else [[] for _ in rows], -1)
        return _pair_batch(torch.from_numpy(source), whole, np.flatnonzero(has_label))

    def lengths(self, corpus: ParallelCorpus, rows: Integers | slice = _ALL) -> Lengths:
        sides = corpus.source.lengths[rows], corpus.target.lengths[rows]
        added = np.array([frame.lengths for frame in self.frames])
        small = np.min_scalar_type(sum(int(lengths.max()) for lengths in sides) + int(added.sum(1).max()))
        added = added.astype(small)
        if len(added) > 1:
            added = added[self._corpora_of(np.arange(len(corpus))[rows] if isinstance(rows, slice) else rows)]
        source, target = (lengths.astype(small) + added[:, side] for side, lengths in enumerate(sides))
        if not self.has_encoder:
            return Lengths(padded=source + target, counted=target)
        return Lengths(np.maximum(source, target), target, key_of_both_sides(source, target))

    def _frames_of(self, rows: Integers) -> list[Frame]:
        if len(self.frames) == 1:
            return [self.frames[0]] * len(rows)
        return [self.frames[number] for number in self._corpora_of(rows)]

    def _corpora_of(self, rows: Integers) -> Integers:
        return np.searchsorted(np.cumsum(self.corpus_sizes), rows, "right")

    def _sources(self, source: Sequences, rows: Integers) -> list[list[int]]:
        return [
            [*frame.before_source, *source.words(row).tolist(), *frame.after_source]
            for frame, row in zip(self._frames_of(rows), rows, strict=True)
        ]


def resplit_layout(
    corpus: ParallelCorpus, collator: Collator, samplers: Sequence[SubwordSampler], examples: Integers, seed: str | None
) -> Layout:
    def load_rows(places: Integers) -> PairBatch:
        rows, sides = examples[places], []
        chances = [random.Random(f"{seed}/{place}") for place in places]
        for side, sampler in zip((corpus.source, corpus.target), samplers, strict=True):
            lines = zip((side.words(row).tolist() for row in rows), chances, strict=True)
            head = collator.is_tagged and side is corpus.target
            sides.append(Sequences.of([[ids[:head] + sampler.resplit(ids[head:], chance)] for ids, chance in lines]))
        return collator.batch(ParallelCorpus(*sides), np.arange(len(rows)))

    return Layout(None, load_rows)


def preference_layout(
    corpus: ParallelCorpus, collator: Collator, source_pad: int, examples: Integers, seed: str | None
) -> Layout:
    """Nothing is random, so the seed plays no part."""
    assert corpus.rejected
    others = ParallelCorpus(corpus.source, corpus.rejected)
    lengths, has_rejected = collator.lengths(corpus, examples), corpus.rejected.lengths[examples] > 0
    widths = np.maximum(lengths.padded, collator.lengths(others, examples).padded).astype(np.int64) * (1 + has_rejected)

    def load_rows(places: Integers) -> PreferenceBatch:
        rows, wanted = examples[places], has_rejected[places]
        first = collator.batch(corpus, rows)
        # A batch has at least one row, which is then left out.
        second, count = collator.batch(others, rows[wanted]) if wanted.any() else first, int(wanted.sum())
        width, kept = max(first.target.size(1), second.target.size(1)), len(second.places) * bool(count)
        (chosen_rows, chosen_columns), (rejected_rows, rejected_columns) = (
            (part.places // part.target.size(1), part.places % part.target.size(1)) for part in (first, second)
        )
        return PreferenceBatch(
            torch.cat((first.source, widened(second.source[:count], first.source.size(1), source_pad))),
            torch.cat((widened(first.target, width, 0), widened(second.target[:count], width, 0))),
            chosen_rows * width + chosen_columns,
            first.labels,
            ((len(rows) + rejected_rows) * width + rejected_columns)[:kept],
            second.labels[0, :kept],
            torch.cat((chosen_rows, torch.from_numpy(np.flatnonzero(wanted))[rejected_rows[:kept]])),
            torch.from_numpy(wanted),
            torch.tensor(lengths.counted.mean(), dtype=torch.float32),
        )

    return Layout(widths, load_rows)


def widened(tokens: Tensor, width: int, pad: int) -> Tensor:
    return torch.nn.functional.pad(tokens, (0, 0, 0, width - tokens.size(1)), value=pad)


def packed_layout(
    corpus: ParallelCorpus, collator: NativeCollator, means: Sequence[float], examples: Integers, seed: str | None
) -> Layout:
    """`means` are the corpus's lengths on the two sides. Nothing is random, so the seed plays no part."""
    lengths = corpus.source.lengths[examples].astype(np.int64) + 1, collator.lengths(corpus, examples).counted
    widths = row_widths([int(side.max()) for side in lengths], means)
    rows = packed_rows(*lengths, widths)

    def load_rows(chosen: Integers) -> PackedBatch:
        counts, pairs = np.array([len(rows[row]) for row in chosen]), np.concatenate([rows[row] for row in chosen])
        apart = collator.batch(corpus, examples[pairs])
        source, source_positions, _ = _end_to_end(
            apart.source, lengths[0][pairs], counts, widths[0], collator.source.pad
        )
        target, target_positions, places = _end_to_end(
            apart.target, lengths[1][pairs], counts, widths[1], collator.target.pad
        )
        return PackedBatch(source, target, places, apart.labels, source_positions, target_positions)

    return Layout(np.full(len(rows), max(widths)), load_rows)


def _end_to_end(padded: Tensor, lengths: Integers, counts: Integers, width: int, pad: int) -> list[Tensor]:
    """Each row takes the next of `counts` sentences. Returns the rows, their positions, and where the tokens are."""
    sentences, offsets = np.nonzero(np.arange(padded.size(1)) < lengths[:, None])
    in_rows = np.add.reduceat(lengths.astype(np.int64), np.cumsum(counts) - counts)
    places = np.flatnonzero(np.arange(width) < in_rows[:, None])
    tokens, positions = np.full((len(counts) * width, padded.size(2)), pad), np.ones(len(counts) * width, np.int64)
    tokens[places], positions[places] = padded.numpy()[sentences, offsets], offsets
    return list(map(torch.from_numpy, (tokens.reshape(len(counts), width, -1), positions.reshape(-1, width), places)))


def _padded(lines: Sequence[Sequence[int]], pad: int) -> Integers:
    return Sequences.of([[line] for line in lines]).padded(np.arange(len(lines)), pad)


def _pair_batch(source: Tensor, whole_target: Integers, places: Integers) -> PairBatch:
    labels = whole_target[:, 1:].reshape(-1, whole_target.shape[2])
    arrays = whole_target[:, :-1], places, labels[places].T
    return PairBatch(source, *(torch.from_numpy(np.ascontiguousarray(array)) for array in arrays))
