"""From a batch of sentence pairs to the loss, with the teachers of a distillation (Hinton et al., 2015)."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.core.metric_names import LENGTH_METRIC
from sockeye_like.core.protocols import Loss
from sockeye_like.families.text.collators import Collator, HfCollator, PackedBatch, PairBatch, PreferenceBatch
from sockeye_like.families.text.model import TextModel, TextShape
from sockeye_like.families.text.options import LengthTaskOptions, SelectionOptions, TextSettings
from sockeye_like.inference.text.loading import read_model
from sockeye_like.losses.bag_of_words import bag_of_words_loss
from sockeye_like.losses.cross_entropy import (
    Smoothing,
    SoftTargets,
    label_log_probabilities,
    masked_output_layer_loss,
    output_layer_loss,
)
from sockeye_like.losses.length import length_loss
from sockeye_like.losses.options import LossOptions
from sockeye_like.losses.preference import cpo_loss
from sockeye_like.losses.sampled_softmax import ClassSampler
from sockeye_like.nn.fast_paths import product_type, swap_for_training
from sockeye_like.nn.number_types import cast_model
from sockeye_like.storage.weights import digest_of_weights
from sockeye_like.tokenizers.tokenizer import Tokenizers


class Teachers:
    def __init__(self, settings: TextSettings) -> None:
        languages = settings.languages
        # A language would make a decoder-only model translate.
        target = () if settings.task == "lm" else languages.target_lang[:1]
        languages = dataclasses.replace(languages, source_lang=languages.source_lang[:1], target_lang=target)
        self._loaded = [(name, read_model(name, languages)) for name in settings.teacher.teacher_model or ()]
        self._models = [teacher.model.requires_grad_(False) for _, teacher in self._loaded]
        self._share = settings.teacher.teacher_share
        self.digest = " ".join(digest_of_weights(model.state_dict()) for model in self._models)

    def tokenizers_for_student(self, settings: TextSettings) -> Tokenizers:
        """The first teacher's tokenizers, for a native student that is trained from scratch."""
        name, tokenizers = self._loaded[0][0], self._loaded[0][1].tokenizers
        if tokenizers.signature:
            raise UserError(
                f"--teacher-model {name} has a tokenizer that this program's own models cannot take. Give --finetune a "
                "smaller model of its family, or train the student on the teacher's translations."
            )
        if tokenizers.factor_counts != list(map(len, settings.corpus.factors.files)):
            raise UserError(f"The training data needs the factors of --teacher-model {name}.")
        if settings.model.ties_embeddings and len({side.vocabulary.tokens for side in tokenizers}) > 1:
            raise UserError(f"--teacher-model {name} has two vocabularies. Add --weight-tying-type trg_softmax.")
        return tokenizers

    def check_fits(self, tokenizers: Tokenizers, collator: Collator, shape: TextShape) -> None:
        """Refuses a teacher that does not fit the student, whose parts are given."""
        for name, teacher in self._loaded:
            theirs = teacher.config.shape
            if teacher.tokenizers.files() != tokenizers.files():
                raise UserError(
                    f"--teacher-model {name} has other vocabularies or subwords than the student. Prepare the data "
                    "with --finetune and the teacher's folder, or train the student on the teacher's translations."
                )
            if (teacher.collator.start, theirs.has_source) != (collator.start, shape.has_source) or not (
                set(shape.tags) <= set(theirs.tags) and teacher.collator.is_tagged == collator.is_tagged
            ):
                raise UserError(f"--teacher-model {name} differs from the student in task, languages or language tags.")
            if isinstance(collator, HfCollator) and teacher.frame != collator.frames[0]:
                raise UserError(f"--teacher-model {name} has another prompt than the student. Give the same --prompt.")
            if theirs.capacity and any(map(operator.gt, shape.max_lengths, theirs.capacity)):
                raise UserError(f"--teacher-model {name} has too few positions for this --max-seq-len. Lower it.")

    @torch.no_grad()
    def targets(self, batch: PairBatch, dtype: torch.dtype) -> SoftTargets:
        """A distribution for each of the batch's labels. The teachers compute in the student's `dtype`."""
        predictors = []
        for module in self._models:
            first = next(module.parameters())
            if (first.device, first.dtype) != (batch.target.device, dtype):
                cast_model(module, batch.target.device, dtype)
            model = cast(TextModel, module)
            hidden = model(batch.source, batch.target)[0].flatten(0, 1).index_select(0, batch.places)
            predictors.append((hidden.to(dtype), model.output))
        return SoftTargets(self._share, predictors)


class TranslationTask:
    def __init__(
        self,
        model: TextModel,
        options: LossOptions,
        factor_weights: Sequence[float] = (),
        selection: SelectionOptions | None = None,
        teachers: Teachers | None = None,
        length: LengthTaskOptions | None = None,
        source_pad_id: int = 0,
        packs: bool = False,
        sampler: ClassSampler | None = None,
        beta: float = 0.0,
    ) -> None:
        self._packs, self._sampler, self._beta = packs, sampler, beta
        self._length, self._source_pad_id = length or LengthTaskOptions(), source_pad_id
        self._text_model, self.model = model, cast(nn.Module, model)
        swap_for_training(self.model)
        self._smoothing = Smoothing(options.label_smoothing, options.label_smoothing_impl == "fairseq")
        self._r_drop = options.r_drop
        self._factor_weights, self._teachers = factor_weights, teachers
        self._selection = selection or SelectionOptions()

    def inputs(self, batch: PairBatch, training: bool) -> tuple[Tensor, ...]:
        inputs = [batch.source, batch.target]
        if isinstance(batch, PackedBatch):
            inputs += [batch.source_positions, batch.target_positions]
        elif training and self._packs:
            # The trace is made on a validation batch, and has to take packed ones.
            inputs += [torch.ones_like(side[:, :, 0]).cumsum(1) - 1 for side in inputs]
        return tuple(torch.cat((tensor, tensor)) for tensor in inputs) if training and self._r_drop else tuple(inputs)

    def loss(self, outputs: tuple[Tensor, ...], batch: PairBatch) -> Loss:
        """Perplexity and accuracy are those of the words."""
        if isinstance(batch, PreferenceBatch):
            return self._preference_loss(outputs[0].flatten(0, 1), batch)
        (hidden, words), soft = self.hidden_states(outputs, batch), None
        if self._teachers and torch.is_grad_enabled():
            soft = self._teachers.targets(batch, product_type(hidden))
        sampler = self._sampler if torch.is_grad_enabled() else None
        is_doubled = len(outputs[0]) > len(batch.target)
        states, r_drop = (_pairs(outputs[0], batch), self._r_drop) if is_doubled else (hidden, 0.0)
        loss = output_layer_loss(states, self._text_model.output, words, self._smoothing, r_drop, soft, sampler)
        loss = self._with_factors(loss, hidden, batch, output_layer_loss)
        if self._length.length_task:
            loss, outputs = self._with_length_loss(loss, outputs[-1], batch), outputs[:-1]
        if len(outputs) > 1:
            logits, rows = outputs[1][: len(batch.target)], batch.places // batch.target.size(1)
            mean = bag_of_words_loss(logits, rows, words, self._selection.bow_task_pos_weight)
            loss = dataclasses.replace(loss, total=loss.total + self._selection.bow_task_weight * len(words) * mean)
        return loss

    def masked_loss(self, outputs: tuple[Tensor, ...], batch: PairBatch) -> Loss:
        """The training loss of the words and their factors, for a batch that has labels of -1."""
        hidden, words = self.hidden_states(outputs, batch)
        states = _pairs(outputs[0], batch) if self._r_drop else hidden
        loss = masked_output_layer_loss(states, self._text_model.output, words, self._smoothing, self._r_drop)
        return self._with_factors(loss, hidden, batch, masked_output_layer_loss)

    def hidden_states(self, outputs: tuple[Tensor, ...], batch: PairBatch) -> tuple[Tensor, Tensor]:
        return outputs[0].flatten(0, 1).index_select(0, batch.places), batch.labels[0]

    def _preference_loss(self, states: Tensor, batch: PreferenceBatch) -> Loss:
        hidden, count = states.index_select(0, torch.cat((batch.places, batch.rejected_places))), len(batch.places)
        labels = torch.cat((batch.labels[0], batch.rejected_labels))
        values, is_first = label_log_probabilities(hidden, self._text_model.output, labels)
        chosen, rejected = (
            values.new_zeros(len(batch.has_rejected)).index_add(0, batch.pairs[part], values[part])
            for part in (slice(count), slice(count, None))
        )
        loss = cpo_loss(chosen, rejected, batch.has_rejected, self._beta, batch.tokens_a_pair)
        return dataclasses.replace(
            loss, count=count, correct=None if torch.is_grad_enabled() else is_first[:count].sum()
        )

    def _with_factors(self, loss: Loss, hidden: Tensor, batch: PairBatch, loss_of: Callable[..., Loss]) -> Loss:
        total, layers = loss.total, self._text_model.factor_outputs
        for layer, labels, weight in zip(layers, batch.labels[1:], self._factor_weights, strict=True):
            total = total + weight * loss_of(hidden, layer, labels, Smoothing()).total
        return dataclasses.replace(loss, total=total)

    def _with_length_loss(self, loss: Loss, ratios: Tensor, batch: PairBatch) -> Loss:
        rows, width = batch.target.shape[:2]
        has_label = torch.zeros(rows * width, device=ratios.device).index_fill_(0, batch.places, 1)
        lengths = (batch.source[:, :, 0] != self._source_pad_id).sum(1), has_label.view(rows, width).sum(1)
        added, squared_error = length_loss(str(self._length.length_task), ratios[:rows], *lengths)
        total = loss.total + self._length.length_task_weight * added
        return dataclasses.replace(loss, total=total, parts={LENGTH_METRIC: squared_error})


def _pairs(states: Tensor, batch: PairBatch) -> Tensor:
    """For R-Drop: each label's states from the two halves of the rows, side by side."""
    states = states.flatten(0, 1)
    return states.index_select(0, torch.stack((batch.places, batch.places + len(states) // 2), 1).flatten())
