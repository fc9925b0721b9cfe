"""Batches of sentence pairs."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sockeye_like.data.corpus import Integers, ParallelCorpus, Sequences
from sockeye_like.data.plan import Lengths
from sockeye_like.data.text.subword_sampling import SubwordSampler
from sockeye_like.data.text.tokenizers import Tokenizers
from sockeye_like.data.text.vocabulary import SpecialIds
from sockeye_like.tasks.batches import TensorBatch


@dataclass(frozen=True)
class PairBatch(TensorBatch):
    #: Tokens and the end symbol, (rows, positions, factors)
    source: Tensor
    #: The start symbol or the tag, and tokens, (rows, positions, factors)
    target: Tensor
    #: Where the flattened target is not padding. Found here, since on a GPU finding them would wait for the device.
    places: Tensor
    #: (factors, places): what follows each of those places
    labels: Tensor


@dataclass(frozen=True)
class Framing:
    """The symbols that go around the sentences of a batch."""

    source: SpecialIds
    target: SpecialIds
    #: Whether each target begins with a tag, which takes the place of the start symbol
    is_tagged: bool = False

    @classmethod
    def of(cls, tokenizers: Tokenizers, is_tagged: bool) -> "Framing":
        return cls(tokenizers.source.special, tokenizers.target.special, is_tagged)

    def padded_source(self, source: Sequences, rows: Integers) -> Tensor:
        return torch.from_numpy(source.padded(rows, self.source.pad, last=self.source.end))


def load_batch(corpus: ParallelCorpus, framing: Framing, rows: Integers) -> PairBatch:
    start = None if framing.is_tagged else framing.target.start
    whole = corpus.target.padded(rows, framing.target.pad, start, framing.target.end)
    # Factors lag their words by a step, so that each is predicted with its word known.
    whole[:, 1:, 1:] = whole[:, :-1, 1:].copy()
    labels = whole[:, 1:].reshape(-1, whole.shape[2])
    places = corpus.target.places(rows, 0 if framing.is_tagged else 1)
    arrays = whole[:, :-1], places, labels[places].T
    return PairBatch(
        framing.padded_source(corpus.source, rows), *(torch.from_numpy(np.ascontiguousarray(array)) for array in arrays)
    )


def load_resplit_batch(
    corpus: ParallelCorpus, framing: Framing, samplers: Sequence[SubwordSampler], rows: Integers, seed: str
) -> PairBatch:
    chance, sides = random.Random(seed), []
    for side, sampler in zip((corpus.source, corpus.target), samplers, strict=True):
        lines = [side.words(row).tolist() for row in rows]
        head = framing.is_tagged and side is corpus.target
        sides.append(Sequences.of([[ids[:head] + sampler.resplit(ids[head:], chance)] for ids in lines]))
    return load_batch(ParallelCorpus(*sides), framing, np.arange(len(rows)))


def lengths_of(corpus: ParallelCorpus, is_tagged: bool) -> Lengths:
    """With the end symbol, in the smallest type: NumPy sorts 16 bits or fewer in linear time."""
    sides = corpus.source.lengths, corpus.target.lengths
    small = np.min_scalar_type(max(int(lengths.max()) for lengths in sides) + 1)
    source, target = sides[0].astype(small) + small.type(1), sides[1].astype(small) + small.type(not is_tagged)
    return Lengths(padded=np.maximum(source, target), counted=target)
