"""From a batch of sentence pairs to a model's inputs, and from its outputs to the loss."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from sockeye_like.config.model import LengthTaskOptions, LossOptions, SelectionOptions
from sockeye_like.config.training import LENGTH_METRIC
from sockeye_like.core.protocols import Loss
from sockeye_like.losses.bag_of_words import bag_of_words_loss
from sockeye_like.losses.cross_entropy import Smoothing, output_layer_loss
from sockeye_like.losses.length import length_loss
from sockeye_like.models.protocol import TextModel
from sockeye_like.nn.fast_paths import swap_for_training
from sockeye_like.nn.products import product_type
from sockeye_like.tasks.translation.batches import PairBatch
from sockeye_like.tasks.translation.teachers import Teachers


class TranslationTask:
    def __init__(
        self,
        model: TextModel,
        options: LossOptions,
        factor_weights: Sequence[float] = (),
        selection: SelectionOptions | None = None,
        teachers: Teachers | None = None,
        length: tuple[LengthTaskOptions, int] | None = None,
    ) -> None:
        """With a `length` task comes the id that pads a source."""
        self._length = length
        self._text_model, self.model = model, cast(nn.Module, model)
        swap_for_training(self.model)
        self._smoothing = Smoothing(options.label_smoothing, options.label_smoothing_impl == "fairseq")
        self._r_drop = options.r_drop
        self._factor_weights, self._teachers = factor_weights, teachers
        self._selection = selection or SelectionOptions()

    def inputs(self, batch: PairBatch, training: bool) -> tuple[Tensor, ...]:
        if training and self._r_drop:
            return batch.source.repeat(2, 1, 1), batch.target.repeat(2, 1, 1)
        return batch.source, batch.target

    def loss(self, outputs: tuple[Tensor, ...], batch: PairBatch) -> Loss:
        """Perplexity and accuracy are those of the words."""
        states, output, (words, *factors) = outputs[0].flatten(0, 1), self._text_model.output, batch.labels
        hidden = states.index_select(0, batch.places)
        soft = (
            self._teachers.targets(batch, product_type(hidden)) if self._teachers and torch.is_grad_enabled() else None
        )
        if len(outputs[0]) > len(batch.target):
            pairs = states.index_select(0, torch.stack((batch.places, batch.places + len(states) // 2), 1).flatten())
            loss = output_layer_loss(pairs, output, words, self._smoothing, self._r_drop, soft)
        else:
            loss = output_layer_loss(hidden, output, words, self._smoothing, soft=soft)
        for layer, labels, weight in zip(self._text_model.factor_outputs, factors, self._factor_weights, strict=True):
            own = output_layer_loss(hidden, layer, labels, Smoothing())
            loss = dataclasses.replace(loss, total=loss.total + weight * own.total)
        if self._length:
            loss, outputs = self._with_length_loss(loss, outputs[-1], batch, *self._length), outputs[:-1]
        if len(outputs) > 1:
            logits, rows = outputs[1][: len(batch.target)], batch.places // batch.target.size(1)
            mean = bag_of_words_loss(logits, rows, words, self._selection.bow_task_pos_weight)
            loss = dataclasses.replace(loss, total=loss.total + self._selection.bow_task_weight * len(words) * mean)
        return loss

    def _with_length_loss(
        self, loss: Loss, ratios: Tensor, batch: PairBatch, options: LengthTaskOptions, pad_id: int
    ) -> Loss:
        rows, width = batch.target.shape[:2]
        has_label = torch.zeros(rows * width, device=ratios.device).index_fill_(0, batch.places, 1)
        lengths = (batch.source[:, :, 0] != pad_id).sum(1), has_label.view(rows, width).sum(1)
        own, squared_error = length_loss(str(options.length_task), ratios[:rows], *lengths)
        total = loss.total + options.length_task_weight * own
        return dataclasses.replace(loss, total=total, parts={LENGTH_METRIC: squared_error})
