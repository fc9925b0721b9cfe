"""From a batch of sentence pairs to a model's inputs, and from its outputs to the loss."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from sockeye_like.config.model import LossOptions
from sockeye_like.core.protocols import Loss
from sockeye_like.losses.cross_entropy import Smoothing, output_layer_loss
from sockeye_like.models.protocol import TextModel
from sockeye_like.nn.fast_paths import swap_for_training
from sockeye_like.tasks.translation.batches import PairBatch


class TranslationTask:
    def __init__(self, model: TextModel, options: LossOptions, factor_weights: Sequence[float] = ()) -> None:
        self._text_model, self.model = model, cast(nn.Module, model)
        swap_for_training(self.model)
        self._smoothing = Smoothing(options.label_smoothing, options.label_smoothing_impl == "fairseq")
        self._r_drop = options.r_drop
        self._factor_weights = factor_weights

    def inputs(self, batch: PairBatch, training: bool) -> tuple[Tensor, ...]:
        if training and self._r_drop:
            return batch.source.repeat(2, 1, 1), batch.target.repeat(2, 1, 1)
        return batch.source, batch.target

    def loss(self, outputs: tuple[Tensor, ...], batch: PairBatch) -> Loss:
        """Perplexity and accuracy are those of the words."""
        states, output, (words, *factors) = outputs[0].flatten(0, 1), self._text_model.output, batch.labels
        hidden = states.index_select(0, batch.places)
        if len(outputs[0]) > len(batch.target):
            pairs = states.index_select(0, torch.stack((batch.places, batch.places + len(states) // 2), 1).flatten())
            loss = output_layer_loss(pairs, output, words, self._smoothing, self._r_drop)
        else:
            loss = output_layer_loss(hidden, output, words, self._smoothing)
        for layer, labels, weight in zip(self._text_model.factor_outputs, factors, self._factor_weights, strict=True):
            own = output_layer_loss(hidden, layer, labels, Smoothing())
            loss = dataclasses.replace(loss, total=loss.total + weight * own.total)
        return loss
