"""From a batch of recordings to a model's inputs, and from its outputs to the loss."""

import dataclasses

import torch
from torch import Tensor, nn

from sockeye_like.config.train import TrainConfig
from sockeye_like.losses.cross_entropy import Smoothing, sliced_cross_entropy
from sockeye_like.losses.ctc import ctc_loss
from sockeye_like.losses.transducer import transducer_loss
from sockeye_like.models.recognizers import AttentionRecognizer, Recognizer, Transducer
from sockeye_like.protocols import Loss
from sockeye_like.tasks.speech.augmentation import at_speeds, masked
from sockeye_like.tasks.speech.batches import FRAME_STEP, SpeechBatch


class SpeechTask:
    """Every loss counts the labels and one end for each recording."""

    def __init__(self, model: Recognizer, options: TrainConfig, sample_rate: int) -> None:
        self.model, self._options, self._sample_rate = model, options, sample_rate
        self._smoothing = Smoothing(options.label_smoothing, options.label_smoothing_impl == "fairseq")

    def inputs(self, batch: SpeechBatch, training: bool) -> tuple[Tensor, ...]:
        options, features, lengths = self._options, batch.features, batch.lengths
        if training and options.speed_perturbation:
            speeds = 1 + options.speed_perturbation * (2 * torch.rand(len(lengths)).to(lengths.device) - 1)
            speeds = torch.minimum(speeds, lengths / batch.least_lengths)
            features, lengths = at_speeds(features, lengths, speeds, self._sample_rate)
        features = self.model.front_end.normalized(features, lengths)
        if training:
            bins = torch.full_like(lengths, features.size(2))
            features = masked(features, 2, bins, options.frequency_masks, options.frequency_mask_share)
            features = masked(features, 1, lengths, options.time_masks, options.time_mask_share)
        features = nn.functional.pad(features, (0, 0, 0, -features.size(1) % FRAME_STEP))
        target = () if options.objective == "ctc" else (batch.target,)
        return *self.model.front_end.expanded(features, lengths), *target

    def loss(self, outputs: tuple[Tensor, ...], batch: SpeechBatch) -> Loss:
        model, (states, lengths, *others) = self.model, outputs
        labels, count, main = batch.target[:, 1:, 0], len(batch.places), None
        if isinstance(model, AttentionRecognizer):
            hidden = others[0].flatten(0, 1).index_select(0, batch.places)
            main = sliced_cross_entropy(
                hidden, model.output.weight, model.output.bias, batch.following, self._smoothing
            )
        elif isinstance(model, Transducer):
            total = transducer_loss(others[0], lengths, others[1], labels, batch.label_counts, model.output)
            main = Loss(total, count, total.detach())
        if model.ctc is None:
            assert main is not None
            return main
        ctc = ctc_loss(model.ctc(states.to(model.ctc.weight.dtype)), lengths, labels, batch.label_counts)
        if main is None:
            return Loss(ctc, count, ctc.detach())
        return dataclasses.replace(main, total=main.total.lerp(ctc, self._options.ctc_weight))
