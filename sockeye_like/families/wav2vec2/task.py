"""Training and decoding a model of the wav2vec2 family."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from sockeye_like.audio.loudness import Loudness
from sockeye_like.audio.sound import Samples
from sockeye_like.core.protocols import Loss, TensorBatch
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.corpus import Integers
from sockeye_like.device import cuda
from sockeye_like.families.speech.batches import (
    TOO_SHORT_FOR_CTC,
    Clip,
    MoreClips,
    SampleRows,
    SampleTask,
    Unusable,
    steps_for_ctc,
)
from sockeye_like.families.speech.ctc import CtcRecognizer
from sockeye_like.families.wav2vec2.model import NEVER, CtcModel, Wav2Vec2Assets
from sockeye_like.losses.ctc import ctc_loss
from sockeye_like.nn.front_end import real_frames
from sockeye_like.tokenizers.units import Units


@dataclass(frozen=True)
class SampleBatch(TensorBatch):
    #: (rows, samples) each
    samples: Tensor
    is_real: Tensor
    labels: Tensor
    #: The encoder's frames and the labels of each row. They stay on the CPU, where the loss reads them.
    steps: Tensor
    label_counts: Tensor

    def to(self, device: torch.device) -> Self:
        moved = {name: getattr(self, name) for name in ("samples", "is_real", "labels")}
        return replace(self, **{name: tensor.to(device, non_blocking=True) for name, tensor in moved.items()})


class CtcTask(SampleTask):
    """As for native models, the loss counts the labels and one end symbol for each recording."""

    model: CtcModel

    def __init__(self, model: CtcModel, assets: Wav2Vec2Assets) -> None:
        self.model, self._assets = model, assets

    def bounds(self, corpus: SpeechCorpus) -> tuple[Integers, Integers]:
        least = self.model.samples_for(steps_for_ctc(corpus.labels))
        return least, np.full_like(least, np.iinfo(least.dtype).max)

    def unusable(self, corpus: SpeechCorpus) -> Unusable:
        return {TOO_SHORT_FOR_CTC: corpus.lengths.astype(np.int64) * corpus.info.bins < self.bounds(corpus)[0]}

    def lay_out(self, clips: Sequence[Clip], random: np.random.RandomState | None, extra: MoreClips) -> SampleRows:
        least = self.model.least_samples_to_mask if random else 0
        return SampleRows(clips, max(least, *(clip.length for clip in clips)))

    def collate(self, rows: Sequence[Clip], width: int) -> SampleBatch:
        sounds, labels = [clip.samples for clip in rows], [torch.tensor(clip.ids) for clip in rows]
        return SampleBatch(
            *self._assets.normalized_samples(sounds, width),
            nn.utils.rnn.pad_sequence(labels, batch_first=True),
            torch.tensor([self.model.steps_in(len(sound)) for sound in sounds]),
            torch.tensor(list(map(len, labels))),
        )

    def inputs(self, batch: SampleBatch, training: bool) -> tuple[Tensor, ...]:
        return (batch.samples, batch.is_real) if self._assets.takes_mask else (batch.samples,)

    def loss(self, outputs: tuple[Tensor, ...], batch: SampleBatch) -> Loss:
        total = ctc_loss(self.model.logits(outputs[0]), batch.steps, batch.labels, batch.label_counts)
        return Loss(total, int(batch.label_counts.sum()) + len(batch.labels), total.detach())

    def hidden_states(self, outputs: tuple[Tensor, ...], batch: SampleBatch) -> tuple[Tensor, None]:
        return real_frames(outputs[0], batch.steps), None


class Wav2Vec2Recognizer(CtcRecognizer):
    model: CtcModel

    def __init__(self, model: CtcModel, assets: Wav2Vec2Assets, units: Units) -> None:
        super().__init__(model, units, assets.extractor.sampling_rate, model.stride)
        self._assets, self.ignores_padding = assets, assets.ignores_padding

    def input_of(self, samples: Samples) -> Samples:
        return samples if self.model.steps_in(len(samples)) else samples[:0]

    def posteriors(self, inputs: list[Samples]) -> list[Tensor]:
        model, device = self.model, self.model.output.weight.device
        given = self._assets.normalized_samples(inputs, int(model.samples_for(1)))
        (hidden,) = model(*(cuda.send(part, device) for part in given[: 2 if len(inputs) > 1 else 1]))
        rows = model.logits(hidden).log_softmax(2, torch.float32).cpu()
        for row, sound in zip(rows, inputs, strict=True):
            if Loudness.of(sound, self._assets.extractor.sampling_rate).is_steady():
                # Normalizing makes silence as loud as speech, and these models then hear letters in it.
                row[:, 0], row[:, 1:] = 0, NEVER
        return [row[: max(1, model.steps_in(len(sound)))] for row, sound in zip(rows, inputs, strict=True)]
