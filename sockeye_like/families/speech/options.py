"""The settings for training a speech model."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sockeye_like.config import kinds
from sockeye_like.config.options import (
    Change,
    Options,
    flag,
    flat_values,
    group,
    having,
    not_having,
    not_using,
    option,
    same_as,
    strictly,
    using,
)
from sockeye_like.core.metric_names import SPEECH_METRICS, TRANSLATION_METRICS, directions
from sockeye_like.data.audio.options import ConditionOptions, RecordingOptions
from sockeye_like.data.options import OrderOptions
from sockeye_like.data.text.options import CorpusOptions
from sockeye_like.families.options import SequenceSettings
from sockeye_like.families.text.options import SamplingOptions
from sockeye_like.losses.options import TeacherOptions
from sockeye_like.nn.options import ModelOptions
from sockeye_like.storage.model_dir import PRETRAINED, ModelDir
from sockeye_like.training.options import batch_requirements

_FRAMES = kinds.integer(0, 6000)
_OF_TRANSFORMER_LAYERS = (
    *("transformer_feed_forward_use_glu", "transformer_activation_type", "clamp_to_dtype"),
    *("transformer_positional_embedding_type", "transformer_preprocess", "transformer_postprocess"),
)
_OF_ATTENTION_LAYERS = (
    *("transformer_attention_heads", "transformer_key_value_heads", "transformer_norm"),
    *("transformer_feed_forward_num_hidden", "transformer_dropout_attention", "transformer_dropout_act"),
)
_CHUNKS = strictly(using("chunk_frames"))
_CTC = strictly(
    having("a CTC loss", lambda recognizer: recognizer.has_ctc, "ctc_weight", "objective"),
    "{flags} needs CTC. Add a --ctc-weight.",
)
_FRAMES_OR_SENTENCES = "A batch of speech is set by --batch-frames, or else by --batch-type sentence and --batch-size."


@dataclass(frozen=True, kw_only=True)
class RecognizerOptions(Options):
    """Speech: model."""

    objective: str = option(
        "ctc", kinds.choice("ctc", "ctc-crf", "attention", "transducer"), "The loss, and the decoder that goes with it."
    )
    ctc_weight: float | None = option(
        None,
        kinds.FRACTION,
        "The share of an auxiliary CTC loss beside attention or a transducer, by default 0; or the weight of the CTC "
        "loss that is added to CTC-CRF's, by default 0.1.",
        requires=strictly(
            not_having(
                "--objective ctc",
                lambda recognizer: recognizer.objective == "ctc" and recognizer.ctc_weight,
                "objective",
            ),
            "{flags} is for --objective attention, transducer or ctc-crf.",
        ),
    )
    intermediate_ctc_weight: float = option(
        0.0, kinds.FRACTION, "The share of a further CTC loss, on the states halfway up the encoder.",
        requires=[strictly(using("encoder", "conformer")), _CTC],
    )  # fmt: skip
    crf_order: int = option(
        3, kinds.integer(1, 8), "The order of CTC-CRF's n-gram model of labels.", requires=using("objective", "ctc-crf")
    )
    crf_smoothing: str = option(
        "witten-bell",
        kinds.choice("witten-bell", "none"),
        "With none, that model allows only n-grams that it has seen.",
        requires=using("objective", "ctc-crf"),
    )
    feature_normalization: str = option(
        "global",
        kinds.choice("global", "level", "utterance", "none"),
        "Scale features by the training data's statistics. level first brings each recording to the same volume, and "
        "utterance takes away its own mean. With --chunk-frames, both do so for each chunk with its context.",
    )
    deltas: int = option(0, kinds.integer(0, 2), "Append the features' derivatives up to this order.")
    stack_frames: int = option(1, kinds.integer(1, 16), "Join this many frames into one.")
    subsampling: int = option(
        4, kinds.one_of(1, 2, 4, 8), "Convolutions before the encoder leave one frame in so many."
    )
    subsampling_channels: int = option(
        64, kinds.integer(1), "Channels of those convolutions.", requires=not_using("subsampling", 1)
    )
    conformer_kernel_size: int = option(
        15, kinds.integer(1), "Frames that a Conformer's convolution spans; odd.",
        requires=using("encoder", "conformer"),
    )  # fmt: skip
    conformer_norm: str = option(
        "layer", kinds.choice("layer", "batch"), "Layer norm or batch norm after that convolution.",
        requires=using("encoder", "conformer"),
    )  # fmt: skip
    predictor_context: int = option(
        0, kinds.integer(0), "A transducer predicts from this many labels; with 0, from all of them by an LSTM.",
        requires=using("objective", "transducer"),
    )  # fmt: skip
    chunk_frames: int = option(
        0, _FRAMES, "Encode chunks of this many 10 ms frames, each on its own, so that the model can stream.",
        requires=strictly(using("objective", "ctc", "ctc-crf"), "{flags} is for --objective ctc or ctc-crf."),
    )  # fmt: skip
    chunk_left_context: int = option(
        0, _FRAMES, "Frames before a chunk that the encoder sees with it.", requires=_CHUNKS
    )
    chunk_right_context: int = option(
        0, _FRAMES, "Frames after a chunk that the encoder sees, and a stream waits for.", requires=_CHUNKS
    )
    model: ModelOptions = group(ModelOptions)

    requirements = {
        "decoder": using("objective", "attention"),
        "embed_dropout": using("objective", "attention", "transducer"),
        _OF_TRANSFORMER_LAYERS: having("Transformer layers", lambda speech: speech.has_layers("transformer")),
        _OF_ATTENTION_LAYERS: having("attention layers", lambda speech: speech.has_layers("transformer", "conformer")),
    }

    def has_layers(self, *encoders: str) -> bool:
        """Whether the model has layers like those of one of `encoders`. An attention decoder has Transformer layers."""
        return self.objective == "attention" or self.model.encoder in encoders

    @property
    def undoes_gain(self) -> bool:
        return self.feature_normalization in ("level", "utterance")

    @property
    def has_ctc(self) -> bool:
        return not self.reads_labels or bool(self.ctc_weight)

    @property
    def is_crf(self) -> bool:
        return self.objective == "ctc-crf"

    @property
    def reads_labels(self) -> bool:
        return self.objective in ("attention", "transducer")

    @property
    def ctc_weight_in_use(self) -> float:
        if self.ctc_weight is not None:
            return self.ctc_weight
        return 0.1 if self.is_crf else 0.0

    @property
    def frames_in_one(self) -> int:
        """How many frames of features make one of the encoder's."""
        return self.stack_frames * self.subsampling

    def extra_errors(self) -> Iterator[str]:
        size, heads = self.model.transformer_model_size[0], self.model.transformer_attention_heads[0]
        if self.conformer_kernel_size % 2 == 0:
            yield f"--conformer-kernel-size must be odd, not {self.conformer_kernel_size}."
        if self.model.encoder == "conformer" and size % (2 * heads):
            yield f"--encoder conformer needs a --transformer-model-size that is a multiple of twice the {heads} heads."
        yield from self.model.embedding_errors()


@dataclass(frozen=True, kw_only=True)
class SpeechDataOptions(Options):
    """Speech: validation and batches."""

    validation_manifest: tuple[str, ...] | None = option(
        None, kinds.several(kinds.FILE_OR_FOLDER), "The validation recordings and their text.", change=Change.PER_WORKER
    )
    corpus_weights: tuple[float, ...] = same_as(SamplingOptions, "corpus_weights")
    validation_size: int = same_as(CorpusOptions, "validation_size")
    batch_frames: int = option(
        10_000, kinds.integer(1), "Frames of 10 ms in one worker's batch, padding included.", change=Change.ON_RESUME
    )


@dataclass(frozen=True, kw_only=True)
class AugmentationOptions(Options):
    """Speech: data augmentation."""

    speed_perturbation: float = option(
        0.0, kinds.real("from 0 to 0.5", lambda share: 0 <= share <= 0.5),
        "Change the tempo and the pitch of each recording by up to this share, say 0.1.",
    )  # fmt: skip
    frequency_masks: int = option(0, kinds.integer(0), "SpecAugment: frequency bands to mask in each recording.")
    frequency_mask_share: float = option(
        0.2, kinds.FRACTION, "The widest band, as a share of the channels.", requires=using("frequency_masks")
    )
    time_masks: int = option(0, kinds.integer(0), "SpecAugment: spans of frames to mask in each recording.")
    time_mask_share: float = option(
        0.05, kinds.FRACTION, "The longest span, as a share of the recording.", requires=using("time_masks")
    )
    chunk_jitter: int = option(0, _FRAMES, "Each training batch has chunks longer or shorter by up to so many frames.")


@dataclass(frozen=True, kw_only=True)
class SpeechTeacherOptions(TeacherOptions):
    """Knowledge distillation."""

    teacher_weight: float = option(
        0.01, kinds.POSITIVE, "Speech: the weight of the squared differences from the teacher.",
        requires=using("teacher_model"),
    )  # fmt: skip

    def extra_errors(self) -> Iterator[str]:
        if len(self.teacher_model or ()) > 1:
            yield "A speech model takes one --teacher-model."


@dataclass(frozen=True, kw_only=True)
class WhisperOptions(Options):
    """Speech: Whisper."""

    full_window_share: float | None = option(
        None,
        kinds.SHARE,
        "The share of the batches that are laid out in Whisper's windows of 30 seconds, which keep it from skipping "
        "speech in long recordings. The others have only their own length, which is faster for short recordings. "
        "By default it is 0.25, and up to 0.75 on under half an hour of audio.",
    )


@dataclass(frozen=True, kw_only=True)
class SpeechSettings(SequenceSettings):
    common = {"Speech": "manifest validation_manifest", **SequenceSettings.common}
    excluded = ("weight_tying_type", "batch_sentences_multiple_of", "tensorboard_embeddings")

    recordings: RecordingOptions = group(RecordingOptions)
    data: SpeechDataOptions = group(SpeechDataOptions)
    augmentation: AugmentationOptions = group(AugmentationOptions)
    conditions: ConditionOptions = group(ConditionOptions)
    recognizer: RecognizerOptions = group(RecognizerOptions)
    teacher: SpeechTeacherOptions = group(SpeechTeacherOptions)
    whisper: WhisperOptions = group(WhisperOptions)

    requirements = batch_requirements("batch_frames", "batch_size") | {
        ("chunk_jitter", "teacher_model"): _CHUNKS,
        "r_drop": strictly(
            having("a CTC loss", lambda settings: settings.recognizer.has_ctc, "ctc_weight", "objective"),
            "For speech, {flags} needs CTC. Add a --ctc-weight.",
        ),
        "batch_size": strictly(using("batch_type", "sentence"), _FRAMES_OR_SENTENCES),
        "batch_frames": strictly(
            not_having("--batch-type sentence", lambda settings: settings.counts_sentences, "batch_type", "batch_size"),
            _FRAMES_OR_SENTENCES,
        ),
        "batch_type": strictly(
            not_having(
                "--batch-frames, if it is sentence",
                lambda settings: settings.counts_sentences and settings.changed("batch_frames"),
                "batch_frames",
            ),
            _FRAMES_OR_SENTENCES,
        ),
        ("optimized_metric",): strictly(
            not_having(
                "--target-lang, if it is an error rate",
                lambda settings: (
                    settings.recordings.target_lang and settings.stopping.optimized_metric in SPEECH_METRICS
                ),
                "target_lang",
            ),
            "{flags}: an error rate favors short translations. Use chrf, bleu or perplexity.",
        ),
        "full_window_share": having("Whisper", lambda settings: settings.tunes_pretrained),
        ("label_smoothing", "label_smoothing_impl"): having(
            "--objective attention or a pretrained model",
            lambda settings: settings.recognizer.objective == "attention" or settings.tunes_pretrained,
        ),
        "gain_perturbation": not_having(
            "--feature-normalization level or utterance",
            lambda settings: settings.recognizer.undoes_gain and not settings.tunes_pretrained,
        ),
    }

    @classmethod
    def of_parent(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], Collection[str]]:
        return ({}, ()) if PRETRAINED in config else super().of_parent(config)

    @classmethod
    def data_settings_of(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {name: config[name] for name in ("sample_rate", "num_mel_bins")} if config["sample_rate"] else {}

    @property
    def tunes_pretrained(self) -> bool:
        return bool(self.start.parent and ModelDir.open_for_training(self.start.parent).is_pretrained)

    @property
    def metrics(self) -> Mapping[str, bool]:
        of_the_loss = ("perplexity", "accuracy") if self.recognizer.objective == "attention" else ("perplexity",)
        return directions(*of_the_loss, *SPEECH_METRICS, *TRANSLATION_METRICS)

    @property
    def model_width(self) -> int:
        return self.recognizer.model.transformer_model_size[0]

    @property
    def least_parameters(self) -> int:
        sides = (0, 1) if self.recognizer.objective == "attention" else (0,)
        return sum(map(self.recognizer.model.least_parameters, sides))

    @property
    def counts_sentences(self) -> bool:
        return self.batches.batch_type == "sentence"

    @property
    def batches_in_use(self) -> OrderOptions:
        """The batch settings in the terms of the batch plan, which counts frames as it does words."""
        batches = dataclasses.replace(super().batches_in_use, batch_sentences_multiple_of=1)
        if self.counts_sentences:
            return batches
        frames = self.updates.global_batch_size or self.data.batch_frames
        return dataclasses.replace(batches, batch_size=frames, batch_type="max-word")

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

    def extra_errors(self) -> Iterator[str]:
        yield from super().extra_errors()
        if self.batches.batch_type == "max-word":
            yield _FRAMES_OR_SENTENCES
        if self.batches.batch_order == "packed":
            yield "--batch-order packed is for text."
        if frames := self.recognizer.chunk_frames:
            if self.augmentation.chunk_jitter >= frames:
                yield "--chunk-jitter must be below --chunk-frames."
            stride, values = self.recognizer.frames_in_one, flat_values(self)
            sizes = "chunk_frames", "chunk_left_context", "chunk_right_context", "chunk_jitter"
            if flags := [flag(name) for name in sizes if values[name] % stride]:
                yield f"{', '.join(flags)} must be a multiple of {stride}, the frames that make one of the encoder's."
