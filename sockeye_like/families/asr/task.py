"""Training a native model: from recordings to a batch, to the model's inputs, and from its outputs to the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from sockeye_like.audio.sound import Samples
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Loss, TensorBatch
from sockeye_like.data.audio.conditions import DRAWS
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.batching import Layout
from sockeye_like.data.corpus import Integers
from sockeye_like.device import cuda
from sockeye_like.families.asr.augmentation import FeatureConditions, at_pitches, at_tempos, masked
from sockeye_like.families.asr.config import AsrConfig, AsrModel
from sockeye_like.families.asr.model import AttentionRecognizer, Transducer, padded_features, upper_half
from sockeye_like.families.speech.batches import (
    FRAME_STEP,
    TOO_SHORT_FOR_CTC,
    UsableRecordings,
    random_state,
    steps_for_ctc,
)
from sockeye_like.families.speech.label_ngram import LabelNgram
from sockeye_like.families.speech.options import RecognizerOptions, SpeechSettings
from sockeye_like.losses.cross_entropy import Smoothing, output_layer_loss
from sockeye_like.losses.ctc import consistency_loss, ctc_loss
from sockeye_like.losses.ctc_crf import CtcCrf
from sockeye_like.losses.transducer import transducer_losses
from sockeye_like.nn.fast_paths import swap_for_training
from sockeye_like.nn.front_end import is_real, real_frames
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.storage.weights import digest_of_weights


@dataclass(frozen=True)
class SpeechBatch(TensorBatch):
    #: (rows, frames, bins)
    features: Tensor
    lengths: Tensor
    #: The fewest frames that hold each row's labels
    least_lengths: Tensor
    #: The start symbol and the labels, (rows, positions, factors)
    target: Tensor
    label_counts: Tensor
    #: Where the flattened target is not padding, and the label or end symbol that follows each of those places
    places: Tensor
    following: Tensor
    #: (rows, 2): the seeds of each row's augmentation and of the whole batch's, which so are the same in any pass
    seeds: Tensor

    def to(self, device: torch.device) -> Self:
        """Lengths stay on the CPU. They decide the sizes of tensors, and reading them back would wait for a GPU."""
        moved = {name: getattr(self, name) for name in ("features", "target", "places", "following")}
        return replace(self, **{name: tensor.to(device, non_blocking=True) for name, tensor in moved.items()})

    def twice(self) -> Self:
        """The batch with all its rows repeated after the last."""
        doubled = {
            name: torch.cat((tensor, tensor)) for name, tensor in vars(self).items() if isinstance(tensor, Tensor)
        }
        places = torch.cat((self.places, self.places + self.target.size(0) * self.target.size(1)))
        return replace(self, **doubled | {"places": places})


class FeatureLoader(UsableRecordings):
    """Leaves out the recordings that are too short for their labels, and those that a `strict` n-gram rules out."""

    def __init__(self, corpus: SpeechCorpus, options: RecognizerOptions, strict: LabelNgram | None = None) -> None:
        self._least: Integers = np.ones(len(corpus.lengths), np.int64)
        if options.has_ctc:
            self._least = (steps_for_ctc(corpus.labels) - 1) * options.frames_in_one + 1
        unusable = {TOO_SHORT_FOR_CTC: corpus.lengths < self._least}
        if strict:
            allowed = [strict.allows(corpus.labels.words(row)) for row in range(len(corpus.labels))]
            unusable["that the unsmoothed label model rules out"] = ~np.array(allowed)
        super().__init__(corpus, unusable, added_count=1)

    def lay_out(self, examples: Integers, seed: str | None) -> Layout:
        def load_rows(places: Integers) -> SpeechBatch:
            drawn = random_state(seed or "").randint(2**31, size=1 + len(examples))
            return self._batch(examples[places], np.column_stack((drawn[1:][places], np.full(len(places), drawn[0]))))

        return Layout(None, load_rows)

    def _batch(self, examples: Integers, seeds: Integers) -> SpeechBatch:
        rows, labels, special = self.rows[examples], self.corpus.labels, self.corpus.units.special
        following = labels.padded(rows, special.pad, last=special.end)[:, :, 0].ravel()
        places = labels.places(rows, 1)
        target, counts = labels.padded(rows, special.pad, first=special.start), labels.lengths[rows].astype(np.int64)
        arrays = self._least[rows], target, counts, places, following[places], seeds
        features = padded_features([self.corpus.features_of(row) for row in rows])
        return SpeechBatch(*features, *map(torch.from_numpy, arrays))


class Teacher:
    def __init__(self, folder: str) -> None:
        source = ModelDir.open_for_training(folder)
        if source.is_pretrained or source.model_type != "speech":
            kind = "pretrained" if source.is_pretrained else source.model_type
            raise UserError(f"--teacher-model {folder} holds a {kind} model. Give a native speech model.")
        self._folder, self._model = folder, AsrModel.read(source)

    @property
    def digest(self) -> str:
        return digest_of_weights(self._model.network.state_dict())

    def check_fits(self, student: AsrConfig) -> None:
        there, here = _what_must_match(self._model.config), _what_must_match(student)
        problems = [
            f"{name} is {there[name]} there and {value} here" for name, value in here.items() if there[name] != value
        ]
        if self._model.config.shape.options.chunk_frames:
            problems.append("it was trained on chunks itself")
        if problems:
            raise UserError(f"--teacher-model {self._folder} does not fit: {'; '.join(problems)}.")

    @torch.no_grad()
    def upper_layers(self, features: Tensor, lengths: Tensor, kept: Tensor) -> list[Tensor]:
        network = self._model.network.to(features.device)
        return upper_half(network.encode_layers(*network.arranged(features, lengths, kept))[0])


class AsrTask:
    """The `Task` of a native model. Every loss counts the labels and one end symbol for each recording."""

    def __init__(
        self, model: AsrModel, options: SpeechSettings, teacher: Teacher | None = None, noises: Sequence[Samples] = ()
    ) -> None:
        self.model, self._sample_rate = model.network, model.config.sample_rate
        swap_for_training(self.model)
        self._options, self._teacher = options, teacher
        self._conditions = None
        if options.conditions.flags_in_use and self._sample_rate:
            self._conditions = FeatureConditions(options.conditions, noises, self._sample_rate, model.config.shape.bins)
        self._smoothing = Smoothing(options.loss.label_smoothing, options.loss.label_smoothing_impl == "fairseq")
        ngram = model.label_ngram
        self._crf = ngram and CtcCrf(*map(torch.from_numpy, (ngram.last, ngram.following, ngram.probabilities)))
        #: The encoder's lengths for the batch that `inputs` saw last, on the CPU. The model returns them on its device.
        self._encoded_lengths = torch.empty(0)

    def inputs(self, batch: SpeechBatch, training: bool) -> tuple[Tensor, ...]:
        augmentation, recognizer = self._options.augmentation, self._options.recognizer
        features, lengths, target, jitter = batch.features, batch.lengths, batch.target, 0
        generators = [torch.Generator().manual_seed(seed) for seed in batch.seeds[:, 0].tolist()]

        def draws(count: int) -> Tensor:
            return torch.stack([torch.rand(count, generator=generator) for generator in generators])

        if training and augmentation.speed_perturbation:
            # Drawn apart, they give more voices than a change of speed does.
            tempos, pitches = (1 + augmentation.speed_perturbation * (2 * draws(2) - 1)).unbind(1)
            features, lengths = at_tempos(features, lengths, tempos.minimum(lengths / batch.least_lengths))
            if self._sample_rate:
                features = at_pitches(features, pitches, self._sample_rate)
        if training and self._options.loss.r_drop:
            # Both views have the same tempo, so that their frames match.
            features, lengths, target = features.repeat(2, 1, 1), lengths.repeat(2), target.repeat(2, 1, 1)
            generators *= 2
        if training and self._conditions:
            features = self._conditions(features, lengths, draws(DRAWS))
        if not recognizer.chunk_frames:
            features = nn.functional.pad(features, (0, 0, 0, -features.size(1) % FRAME_STEP))
        kept = torch.ones_like(features)
        if training:
            bins = torch.full_like(lengths, features.size(2))
            kept = masked(kept, 2, bins, draws(2 * augmentation.frequency_masks), augmentation.frequency_mask_share)
            kept = masked(kept, 1, lengths, draws(2 * augmentation.time_masks), augmentation.time_mask_share)
        self._encoded_lengths = (lengths + recognizer.frames_in_one - 1) // recognizer.frames_in_one
        lengths = cuda.send(lengths, features.device)
        if training and recognizer.chunk_frames:
            most = augmentation.chunk_jitter // recognizer.frames_in_one
            jitter = recognizer.frames_in_one * (batch.seeds.tolist()[0][1] % (2 * most + 1) - most)
        arranged = self.model.arranged(features, lengths, kept, jitter)
        if recognizer.reads_labels:
            return *arranged, target
        if training and self._teacher:
            return *arranged, *self._teacher.upper_layers(features, lengths, kept)
        return arranged

    def loss(self, outputs: tuple[Tensor, ...], batch: SpeechBatch) -> Loss:
        (states, lengths, halfway, *_), ctc = outputs, self.model.ctc
        if ctc is None:
            return self._loss(outputs, None, batch)
        # With --r-drop, `inputs` has given the model each row twice.
        rows = batch if len(states) == len(batch.lengths) else batch.twice()
        loss = self._loss(outputs, logits := ctc(states.to(ctc.weight.dtype)), rows)
        if weight := self._options.recognizer.intermediate_ctc_weight:
            given = ctc(halfway.to(ctc.weight.dtype)), self._encoded_lengths, rows.target[:, 1:, 0], rows.label_counts
            loss = replace(loss, total=loss.total.lerp(ctc_loss(*given), weight))
        if rows is batch:
            return loss
        total = loss.total + self._options.loss.r_drop * consistency_loss(logits, is_real(lengths, states.size(1)))
        return Loss(total / 2, len(batch.places), None if loss.nll is None else loss.nll / 2)

    def hidden_states(self, outputs: tuple[Tensor, ...], batch: SpeechBatch) -> tuple[Tensor, Tensor | None]:
        """A transducer's decoder is its predictor. Of the two views of --r-drop, this gives the first."""
        if self._options.recognizer.reads_labels:
            return outputs[-1].flatten(0, 1).index_select(0, batch.places), batch.following
        return real_frames(outputs[0], self._encoded_lengths[: len(batch.lengths)]), None

    def _loss(self, outputs: tuple[Tensor, ...], ctc_logits: Tensor | None, batch: SpeechBatch) -> Loss:
        model, lengths, others = self.model, self._encoded_lengths, outputs[3:]
        labels, count, main = batch.target[:, 1:, 0], len(batch.places), None
        if isinstance(model, AttentionRecognizer):
            hidden, _ = self.hidden_states(outputs, batch)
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
            return replace(main, total=main.total.lerp(ctc_loss(*given), weight))
        if self._crf:
            nll, ctc = self._crf(*given)
            total = nll + weight * ctc
        else:
            total = nll = ctc_loss(*given)
        return Loss(total + self._options.teacher.teacher_weight * others[0] if others else total, count, nll.detach())


def _what_must_match(config: AsrConfig) -> dict[str, int | None]:
    options = config.shape.options
    return {
        "the sample rate": config.sample_rate,
        "the size of a frame": config.shape.bins,
        "--subsampling times --stack-frames": options.frames_in_one,
        "the encoder's depth": options.model.num_layers[0],
        "the encoder's width": options.model.transformer_model_size[0],
    }
