"""The settings for training a speech recognizer, and for preparing its data."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sockeye_like.config import kinds
from sockeye_like.config.data import OrderOptions
from sockeye_like.config.finetuning import StartOptions
from sockeye_like.config.model import TeacherOptions
from sockeye_like.config.model_file import PRETRAINED
from sockeye_like.config.options import Change, Conflict, Options, flag, flat_values, group, option, options_of, same_as
from sockeye_like.config.pretrained import LanguageOptions, is_pretrained
from sockeye_like.config.speech import FRAMES, SHARE, ConditionOptions, RecognizerOptions, RecordingOptions
from sockeye_like.config.text import CorpusOptions
from sockeye_like.config.training import SPEECH_METRICS, directions
from sockeye_like.tasks.spec import SUPERSEDED, PrepareSettings, SequenceSettings

_OF_WHOLE_RECORDINGS = ("level", "utterance")
_CHUNK_SIZES = ("chunk_left_context", "chunk_right_context", "chunk_jitter")


@dataclass(frozen=True, kw_only=True)
class SpeechDataOptions(Options):
    """Speech: validation and batches."""

    validation_manifest: str | None = option(
        None, kinds.FILE_OR_FOLDER, "The validation recordings and their text.", change=Change.PER_WORKER
    )
    validation_size: int = same_as(CorpusOptions, "validation_size")
    batch_frames: int = option(
        10_000, kinds.integer(1), "Frames of 10 ms in one worker's batch, padding included.", change=Change.ON_RESUME
    )


@dataclass(frozen=True, kw_only=True)
class AugmentationOptions(Options):
    """Speech: data augmentation."""

    speed_perturbation: float = option(
        0.0, kinds.real("from 0 to 0.5", lambda share: 0 <= share <= 0.5),
        "Play each recording faster or slower by up to this share, say 0.1.",
    )  # fmt: skip
    frequency_masks: int = option(0, kinds.integer(0), "SpecAugment: frequency bands to mask in each recording.")
    frequency_mask_share: float = option(0.2, kinds.FRACTION, "The widest band, as a share of the channels.")
    time_masks: int = option(0, kinds.integer(0), "SpecAugment: spans of frames to mask in each recording.")
    time_mask_share: float = option(0.05, kinds.FRACTION, "The longest span, as a share of the recording.")
    chunk_jitter: int = option(0, FRAMES, "Each training batch has chunks longer or shorter by up to so many frames.")

    def own_notes(self) -> Iterator[str]:
        if not self.frequency_masks:
            yield from self.without_effect("without --frequency-masks", "frequency_mask_share")
        if not self.time_masks:
            yield from self.without_effect("without --time-masks", "time_mask_share")


@dataclass(frozen=True, kw_only=True)
class SpeechTeacherOptions(TeacherOptions):
    """Knowledge distillation."""

    teacher_weight: float = option(
        0.01, kinds.POSITIVE, "Speech: the weight of the squared differences from the teacher.", former="twin_weight"
    )

    def own_errors(self) -> Iterator[str]:
        if len(self.teacher_model or ()) > 1:
            yield "A speech model takes one --teacher-model."

    def own_notes(self) -> Iterator[str]:
        if not self.teacher_model:
            yield from self.without_effect("without --teacher-model", "teacher_weight")


@dataclass(frozen=True, kw_only=True)
class WhisperOptions(Options):
    """Speech: Whisper."""

    source_lang: tuple[str, ...] = same_as(LanguageOptions, "source_lang")
    full_window_share: float | None = option(
        None,
        SHARE,
        "The share of the batches that are laid out in Whisper's windows of 30 seconds, which keep it from skipping "
        "speech in long recordings. The others have only their own length, which is faster for short recordings. "
        "By default it is 0.25, and up to 0.75 on under half an hour of audio.",
    )

    def own_errors(self) -> Iterator[str]:
        if len(set(self.source_lang)) > 1:
            yield "--source-lang takes one language for speech."


@dataclass(frozen=True, kw_only=True)
class SpeechSettings(SequenceSettings):
    common = {"Speech": "manifest validation_manifest batch_frames", **SequenceSettings.common}
    excluded = ("weight_tying_type", "batch_sentences_multiple_of", "tensorboard_embeddings")

    recordings: RecordingOptions = group(RecordingOptions)
    data: SpeechDataOptions = group(SpeechDataOptions)
    augmentation: AugmentationOptions = group(AugmentationOptions)
    conditions: ConditionOptions = group(ConditionOptions)
    recognizer: RecognizerOptions = group(RecognizerOptions)
    teacher: SpeechTeacherOptions = group(SpeechTeacherOptions)
    whisper: WhisperOptions = group(WhisperOptions)

    @classmethod
    def of_parent(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], Collection[str]]:
        return ({}, ()) if PRETRAINED in config else super().of_parent(config)

    @classmethod
    def data_settings_of(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {name: config[name] for name in ("sample_rate", "num_mel_bins")} if config["sample_rate"] else {}

    @property
    def tunes_pretrained(self) -> bool:
        return bool(self.start.parent and is_pretrained(self.start.parent))

    @property
    def metrics(self) -> Mapping[str, bool]:
        of_the_loss = ("perplexity", "accuracy") if self.recognizer.objective == "attention" else ("perplexity",)
        return directions(*of_the_loss, *SPEECH_METRICS)

    @property
    def model_width(self) -> int:
        return self.recognizer.model.transformer_model_size[0]

    @property
    def least_parameters(self) -> int:
        sides = (0, 1) if self.recognizer.objective == "attention" else (0,)
        return sum(map(self.recognizer.model.least_parameters, sides))

    @property
    def batches_in_use(self) -> OrderOptions:
        """In the terms of the batch plan, which counts frames as it does words."""
        batches = dataclasses.replace(self.batches, batch_sentences_multiple_of=1)
        if batches.batch_type == "sentence":
            return batches
        return dataclasses.replace(batches, batch_size=self.data.batch_frames, batch_type="max-word")

    def data_errors(self) -> Iterator[str]:
        prepared, manifest = self.prepared.prepared_data, self.recordings.manifest
        if prepared and manifest:
            yield "Give either --prepared-data or --manifest, not both."
        if not (prepared or manifest):
            yield "Give the training data with --manifest, or with --prepared-data."
        if prepared and (self.data.validation_size or not self.data.validation_manifest):
            yield "Prepared speech takes its validation data from --validation-manifest, not from --validation-size."
        elif bool(self.data.validation_manifest) == bool(self.data.validation_size):
            yield "Give the validation data with either --validation-manifest or --validation-size."

    def own_errors(self) -> Iterator[str]:
        yield from super().own_errors()
        yield from self._chunk_errors()
        if self.loss.r_drop and not self.recognizer.has_ctc:
            yield Conflict(
                "For speech, --r-drop needs CTC. Add a --ctc-weight.", ["r_drop"], ["ctc_weight", "objective"]
            )
        message = "A batch of speech is set by --batch-frames, or else by --batch-type sentence and --batch-size."
        if self.batches.batch_type == "sentence":
            if self.changed("batch_frames"):
                yield Conflict(message, ["batch_frames"], ["batch_type", "batch_size"], mutual=True)
        elif self.changed("batch_size", "batch_type"):
            yield Conflict(message, ["batch_size"], ["batch_type"])

    def own_notes(self) -> Iterator[str]:
        yield from super().own_notes()
        if self.tunes_pretrained:
            return
        yield from self.without_effect("except on Whisper", "source_lang", "full_window_share")
        if (normalization := self.recognizer.feature_normalization) in _OF_WHOLE_RECORDINGS:
            yield from self.without_effect(f"with --feature-normalization {normalization}", "gain_perturbation")
        if (objective := self.recognizer.objective) != "attention":
            yield from self.without_effect(f"with --objective {objective}", "label_smoothing", "label_smoothing_impl")

    def _chunk_errors(self) -> Iterator[str]:
        frames, stride, values = self.recognizer.chunk_frames, self.recognizer.frames_in_one, flat_values(self)
        if not frames:
            if flags := self.changed(*(names := (*_CHUNK_SIZES, "teacher_model"))):
                yield Conflict(f"--chunk-frames is needed for {' and '.join(flags)}.", names, ["chunk_frames"])
            return
        if self.recognizer.objective not in ("ctc", "ctc-crf"):
            yield Conflict("--chunk-frames is for --objective ctc or ctc-crf.", ["chunk_frames"], ["objective"])
        if self.recognizer.feature_normalization in _OF_WHOLE_RECORDINGS:
            message = "--chunk-frames needs --feature-normalization global or none: a stream's mean is not known yet."
            yield Conflict(message, ["feature_normalization"], ["chunk_frames"])
        if self.augmentation.chunk_jitter >= frames:
            yield "--chunk-jitter must be below --chunk-frames."
        if flags := [flag(name) for name in ("chunk_frames", *_CHUNK_SIZES) if values[name] % stride]:
            yield f"{', '.join(flags)} must be a multiple of {stride}, the frames that make one of the encoder's."


@dataclass(frozen=True, kw_only=True)
class SpeechPrepareSettings(PrepareSettings):
    data_names = ("manifest",)

    finetune: str | None = same_as(StartOptions, "finetune", help="Use the tokenizer of this model, as train will.")
    extend_vocab: bool = same_as(StartOptions, "extend_vocab")
    recordings: RecordingOptions = group(RecordingOptions)

    def own_errors(self) -> Iterator[str]:
        yield from super().own_errors()
        if self.extend_vocab and not self.finetune:
            yield "--finetune is needed for --extend-vocab."

    def own_notes(self) -> Iterator[str]:
        yield from super().own_notes()
        yield from self.without_effect("on speech", "seed")
        if self.finetune:
            names = [name for name in SUPERSEDED if name in options_of(type(self))]
            yield from self.without_effect("beside what --finetune brings", *names, "sample_rate", "num_mel_bins")
