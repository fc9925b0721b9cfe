"""From a batch of recordings to a model's inputs, and from its outputs to the loss."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sockeye_like.audio.sound import Samples
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Loss
from sockeye_like.device import cuda
from sockeye_like.families.asr.augmentation import FeatureConditions, at_speeds, masked
from sockeye_like.families.asr.batches import SpeechBatch
from sockeye_like.families.asr.config import AsrConfig, AsrModel
from sockeye_like.families.asr.model import AttentionRecognizer, Transducer, upper_half
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.speech.waveforms import FRAME_STEP
from sockeye_like.families.table import speech_family
from sockeye_like.losses.cross_entropy import Smoothing, output_layer_loss
from sockeye_like.losses.ctc import consistency_loss, ctc_loss
from sockeye_like.losses.ctc_crf import CtcCrf
from sockeye_like.losses.transducer import transducer_losses
from sockeye_like.nn.fast_paths import swap_for_training
from sockeye_like.nn.front_end import is_real
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.storage.weights import digest_of_weights


class Teacher:
    def __init__(self, folder: str) -> None:
        speech_family(source := ModelDir.open_for_training(folder))
        if source.is_pretrained:
            raise UserError(f"--teacher-model {folder} is a pretrained model. Give a native one.")
        self._folder, self._model = folder, AsrModel.read(source)

    @property
    def digest(self) -> str:
        return digest_of_weights(self._model.network.state_dict())

    def check_fits(self, student: AsrConfig) -> None:
        theirs, ours = _what_must_match(self._model.config), _what_must_match(student)
        problems = [
            f"{name} is {theirs[name]} there and {own} here" for name, own in ours.items() if theirs[name] != own
        ]
        if self._model.config.shape.options.chunk_frames:
            problems.append("it was trained on chunks itself")
        if problems:
            raise UserError(f"--teacher-model {self._folder} does not fit: {'; '.join(problems)}.")

    @torch.no_grad()
    def upper_layers(self, features: Tensor, lengths: Tensor, kept: Tensor) -> list[Tensor]:
        """`features` are not normalized yet, and `kept` is 0 where SpecAugment hides them."""
        network = self._model.network.to(features.device)
        seen = network.front_end.normalized(features, lengths) * kept
        return upper_half(network.encode_layers(*network.arranged(seen, lengths))[0])


def _what_must_match(config: AsrConfig) -> dict[str, int | None]:
    options = config.shape.options
    return {
        "the sample rate": config.sample_rate,
        "the size of a frame": config.shape.bins,
        "--subsampling times --stack-frames": options.frames_in_one,
        "the encoder's depth": options.model.num_layers[0],
        "the encoder's width": options.model.transformer_model_size[0],
    }


class AsrTask:
    """Every loss counts the labels and one end for each recording."""

    def __init__(
        self,
        model: AsrModel,
        options: SpeechSettings,
        teacher: Teacher | None = None,
        noises: Sequence[Samples] = (),
    ) -> None:
        self.model, self._sample_rate = model.network, model.config.sample_rate
        # The few layers on top keep torch's own product, so that a run resumes with the rounding that it began with.
        for name, part in self.model.named_children():
            if name in ("subsampling", "encoder", "decoder"):
                swap_for_training(part)
        self._options, self._teacher = options, teacher
        self._conditions = None
        if options.conditions.flags_in_use and self._sample_rate:
            self._conditions = FeatureConditions(options.conditions, noises, self._sample_rate, model.config.shape.bins)
        self._smoothing = Smoothing(options.loss.label_smoothing, options.loss.label_smoothing_impl == "fairseq")
        ngram = model.label_ngram
        self._crf = ngram and CtcCrf(*map(torch.from_numpy, (ngram.last, ngram.following, ngram.probabilities)))
        #: The encoder's lengths for the batch that `inputs` saw last, on the CPU. The model's own are on its device.
        self._encoded_lengths = torch.empty(0)

    def inputs(self, batch: SpeechBatch, training: bool) -> tuple[Tensor, ...]:
        augmentation, recognizer = self._options.augmentation, self._options.recognizer
        features, lengths, target, jitter = batch.features, batch.lengths, batch.target, 0
        if training and augmentation.speed_perturbation:
            speeds = 1 + augmentation.speed_perturbation * (2 * torch.rand(len(lengths)) - 1)
            speeds = torch.minimum(speeds, lengths / batch.least_lengths)
            features, lengths = at_speeds(features, lengths, speeds, self._sample_rate)
        if training and self._options.loss.r_drop:
            # Both views have the same speed, so that their frames match.
            features, lengths, target = features.repeat(2, 1, 1), lengths.repeat(2), target.repeat(2, 1, 1)
        if training and self._conditions:
            features = self._conditions(features, lengths)
        kept = torch.ones_like(features)
        if training:
            bins = torch.full_like(lengths, features.size(2))
            kept = masked(kept, 2, bins, augmentation.frequency_masks, augmentation.frequency_mask_share)
            kept = masked(kept, 1, lengths, augmentation.time_masks, augmentation.time_mask_share)
        self._encoded_lengths = (lengths + recognizer.frames_in_one - 1) // recognizer.frames_in_one
        lengths = cuda.send(lengths, features.device)
        normalized = self.model.front_end.normalized(features, lengths) * kept
        if not recognizer.chunk_frames:
            normalized = nn.functional.pad(normalized, (0, 0, 0, -features.size(1) % FRAME_STEP))
        elif training:
            most = augmentation.chunk_jitter // recognizer.frames_in_one
            jitter = recognizer.frames_in_one * int(torch.randint(-most, most + 1, ()))
        arranged = self.model.arranged(normalized, lengths, jitter)
        if recognizer.reads_labels:
            return *arranged, target
        if training and self._teacher:
            return *arranged, *self._teacher.upper_layers(features, lengths, kept)
        return arranged

    def loss(self, outputs: tuple[Tensor, ...], batch: SpeechBatch) -> Loss:
        states, ctc = outputs[0], self.model.ctc
        logits = None if ctc is None else ctc(states.to(ctc.weight.dtype))
        if logits is None or len(states) == len(batch.lengths):
            return self._loss(outputs, logits, batch)
        # With --r-drop, `inputs` has given the model each row twice.
        both, real = self._loss(outputs, logits, batch.twice()), is_real(outputs[1], states.size(1))
        total = both.total + self._options.loss.r_drop * consistency_loss(logits, real)
        return Loss(total / 2, len(batch.places), None if both.nll is None else both.nll / 2)

    def _loss(self, outputs: tuple[Tensor, ...], ctc_logits: Tensor | None, batch: SpeechBatch) -> Loss:
        model, lengths, (_, _, *others) = self.model, self._encoded_lengths, outputs
        labels, count, main = batch.target[:, 1:, 0], len(batch.places), None
        if isinstance(model, AttentionRecognizer):
            hidden = others[0].flatten(0, 1).index_select(0, batch.places)
            main = output_layer_loss(hidden, model.output, batch.following, self._smoothing)
        elif isinstance(model, Transducer):
            total = transducer_losses(others[0], lengths, others[1], labels, batch.label_counts, model.output).sum()
            main = Loss(total, count, total.detach())
        if ctc_logits is None:
            assert main is not None
            return main
        given = ctc_logits, lengths, labels, batch.label_counts
        weight = self._options.recognizer.ctc_weight_in_use
        if main is not None:
            return dataclasses.replace(main, total=main.total.lerp(ctc_loss(*given), weight))
        if self._crf:
            nll, ctc = self._crf(*given)
            total = nll + weight * ctc
        else:
            total = nll = ctc_loss(*given)
        return Loss(total + self._options.teacher.teacher_weight * others[0] if others else total, count, nll.detach())
