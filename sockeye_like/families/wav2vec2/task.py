"""Training and decoding a model of the wav2vec2 family."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from sockeye_like.audio.loudness import is_steady
from sockeye_like.audio.sound import Samples
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Loss, TensorBatch
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.corpus import Integers
from sockeye_like.device import cuda
from sockeye_like.families.speech.ctc_decoder import CtcDecoder
from sockeye_like.families.speech.options import RecognitionOptions
from sockeye_like.families.speech.recognizer import SpeechHypothesis, SpeechTraits, in_batches
from sockeye_like.families.speech.waveforms import TOO_SHORT_FOR_CTC, Clip, steps_for_ctc
from sockeye_like.families.wav2vec2.model import NEVER, CtcModel, Wav2Vec2Assets
from sockeye_like.losses.ctc import ctc_loss
from sockeye_like.tokenizers.units import Units

#: These models were trained on pieces of about this length, and their attention grows with its square.
_PIECE_SECONDS = 20.0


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


class CtcTask:
    """A `Task` and a `Batching`. As for our own models, the loss counts the labels and one end for each recording."""

    added_count = 1

    def __init__(self, model: CtcModel, description: Wav2Vec2Assets) -> None:
        self.model, self._description = model, description

    def bounds(self, corpus: SpeechCorpus) -> tuple[Integers, Integers]:
        least = self.model.samples_for(steps_for_ctc(corpus.labels))
        return least, np.full_like(least, np.iinfo(least.dtype).max)

    def unusable(self, corpus: SpeechCorpus) -> dict[str, np.ndarray]:
        return {TOO_SHORT_FOR_CTC: corpus.lengths.astype(np.int64) * corpus.description.bins < self.bounds(corpus)[0]}

    def batch(
        self, clips: Sequence[Clip], random: np.random.RandomState | None, fillers: Iterator[Clip]
    ) -> SampleBatch:
        sounds, labels = [one.samples for one in clips], [torch.tensor(one.ids) for one in clips]
        return SampleBatch(
            *self._description.normalized_samples(sounds, self.model.least_samples_to_mask if random else 0),
            nn.utils.rnn.pad_sequence(labels, batch_first=True),
            torch.tensor([self.model.steps_in(len(one)) for one in sounds]),
            torch.tensor(list(map(len, labels))),
        )

    def inputs(self, batch: SampleBatch, training: bool) -> tuple[Tensor, ...]:
        return (batch.samples, batch.is_real) if self._description.takes_mask else (batch.samples,)

    def loss(self, outputs: tuple[Tensor, ...], batch: SampleBatch) -> Loss:
        total = ctc_loss(self.model.logits(outputs[0]), batch.steps, batch.labels, batch.label_counts)
        return Loss(total, int(batch.label_counts.sum()) + len(batch.labels), total.detach())


class CtcRecognizer:
    """A `SpeechRecognizer`."""

    def __init__(self, model: CtcModel, description: Wav2Vec2Assets, units: Units) -> None:
        self.model, self.description, self._units, rate = model, description, units, description.extractor.sampling_rate
        self.traits = SpeechTraits(rate, 0, _PIECE_SECONDS, model.stride / rate, has_times=True, ctc_units=units)

    def move_to(self, device: torch.device) -> None:
        self.model.to(device)

    def input_of(self, samples: Samples) -> Samples:
        return samples if self.model.steps_in(len(samples)) else samples[:0]

    def recognition(self, options: RecognitionOptions) -> "_CtcDecoder":
        options.refuse_language()
        if options.ctc_weight not in (None, 1) or options.lm != options.arpa:
            raise UserError("This model has only CTC: its --ctc-weight is 1, and its --lm is an ARPA file.")
        return _CtcDecoder(self, CtcDecoder(self._units, None, self.traits.seconds_a_step, options), options)


class _CtcDecoder:
    def __init__(self, owner: CtcRecognizer, decoder: CtcDecoder, options: RecognitionOptions) -> None:
        self._model, self._description, self._decoder = owner.model, owner.description, decoder
        self._batch_size = options.batch_size if owner.description.ignores_padding else 1

    @torch.inference_mode()
    def decode(
        self, inputs: Sequence[Samples], at_each_step: Callable[[], None] = lambda: None
    ) -> list[SpeechHypothesis]:
        model, device = self._model, self._model.output.weight.device

        def run(sounds: list[Samples]) -> list[SpeechHypothesis]:
            at_each_step()
            given = self._description.normalized_samples(sounds, int(model.samples_for(1)))
            (hidden,) = model(*(cuda.send(part, device) for part in given[: 2 if len(sounds) > 1 else 1]))
            rows = zip(model.logits(hidden).log_softmax(2, torch.float32).cpu(), sounds, strict=True)
            return [self._result(own[: max(1, model.steps_in(len(sound)))], sound) for own, sound in rows]

        return in_batches(inputs, self._batch_size, run)

    def _result(self, posteriors: Tensor, sound: Samples) -> SpeechHypothesis:
        if is_steady(sound, self._description.extractor.sampling_rate):
            # Normalizing makes silence as loud as speech, and these models then hear letters in it.
            posteriors[:, 0], posteriors[:, 1:] = 0, NEVER
        return self._decoder.recognized(posteriors)
