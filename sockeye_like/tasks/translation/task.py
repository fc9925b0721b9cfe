"""A batch of sentence pairs, and the loss on it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sockeye_like.config.model import LossOptions
from sockeye_like.data.corpus import Integers, ParallelCorpus
from sockeye_like.data.plan import Lengths
from sockeye_like.data.vocabulary import BOS, EOS, PAD
from sockeye_like.losses.cross_entropy import Smoothing, r_drop_loss, sliced_cross_entropy
from sockeye_like.models.encoder_decoder import EncoderDecoder
from sockeye_like.protocols import Loss
from sockeye_like.tasks.batches import TensorBatch


@dataclass(frozen=True)
class PairBatch(TensorBatch):
    #: Tokens and the end symbol, (rows, positions, factors)
    source: Tensor
    #: The start symbol and tokens, (rows, positions, factors)
    target: Tensor
    #: Where the flattened target is not padding. Found here, since on a GPU finding them would wait for the device.
    places: Tensor
    #: The token that follows each of those places
    labels: Tensor


def load_batch(corpus: ParallelCorpus, rows: Integers) -> PairBatch:
    labels = corpus.target.padded(rows, last=EOS)[:, :, 0].ravel()
    places = np.flatnonzero(labels != PAD)
    arrays = corpus.source.padded(rows, last=EOS), corpus.target.padded(rows, first=BOS), places, labels[places]
    return PairBatch(*map(torch.from_numpy, arrays))


def lengths_of(corpus: ParallelCorpus) -> Lengths:
    """With the end symbol, in the smallest type: NumPy sorts 16 bits or fewer in linear time."""
    sides = corpus.source.lengths, corpus.target.lengths
    small = np.min_scalar_type(max(int(lengths.max()) for lengths in sides) + 1)
    source, target = (lengths.astype(small) + small.type(1) for lengths in sides)
    return Lengths(padded=np.maximum(source, target), counted=target)


class TranslationTask:
    def __init__(self, model: EncoderDecoder, options: LossOptions) -> None:
        self.model = model
        self._smoothing = Smoothing(options.label_smoothing, options.label_smoothing_impl == "fairseq")
        self._r_drop = options.r_drop

    def inputs(self, batch: PairBatch, training: bool) -> tuple[Tensor, ...]:
        if training and self._r_drop:
            return batch.source.repeat(2, 1, 1), batch.target.repeat(2, 1, 1)
        return batch.source, batch.target

    def loss(self, outputs: tuple[Tensor, ...], batch: PairBatch) -> Loss:
        hidden, output = outputs[0].flatten(0, 1), self.model.output
        if len(outputs[0]) > len(batch.target):
            pairs = hidden.index_select(0, torch.stack((batch.places, batch.places + len(hidden) // 2), 1).flatten())
            return r_drop_loss(pairs, output.weight, output.bias, batch.labels, self._smoothing, self._r_drop)
        hidden = hidden.index_select(0, batch.places)
        return sliced_cross_entropy(hidden, output.weight, output.bias, batch.labels, self._smoothing)
