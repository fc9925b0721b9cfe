"""The settings for training a speech model, and for decoding with one."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sockeye_like.config import kinds
from sockeye_like.config.command import encoding_option
from sockeye_like.config.options import Change, Conflict, Options, flag, flat_values, group, option, same_as
from sockeye_like.core.errors import UserError
from sockeye_like.core.metric_names import SPEECH_METRICS, directions
from sockeye_like.data.audio.options import SHARE, ConditionOptions, RecordingOptions
from sockeye_like.data.options import OrderOptions
from sockeye_like.data.text.options import CorpusOptions
from sockeye_like.families.options import SequenceSettings
from sockeye_like.losses.options import TeacherOptions
from sockeye_like.nn.options import ModelOptions
from sockeye_like.storage.model_dir import PRETRAINED, ModelDir
from sockeye_like.tokenizers.options import LanguageOptions

FRAMES = kinds.integer(0, 6000)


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
    )
    crf_order: int = option(3, kinds.integer(1, 8), "The order of CTC-CRF's n-gram model of labels.")
    crf_smoothing: str = option(
        "witten-bell",
        kinds.choice("witten-bell", "none"),
        "With none, that model allows only n-grams that it has seen.",
    )
    feature_normalization: str = option(
        "global",
        kinds.choice("global", "level", "utterance", "none"),
        "Scale features by the training data's statistics. level first brings each recording to the same volume, and "
        "utterance takes away its own mean.",
    )
    deltas: int = option(0, kinds.integer(0, 2), "Append the features' derivatives up to this order.")
    stack_frames: int = option(1, kinds.integer(1, 16), "Join this many frames into one.")
    subsampling: int = option(
        4, kinds.one_of(1, 2, 4, 8), "Convolutions before the encoder leave one frame in so many."
    )
    subsampling_channels: int = option(64, kinds.integer(1), "Channels of those convolutions.")
    conformer_kernel_size: int = option(15, kinds.integer(1), "Frames that a Conformer's convolution spans; odd.")
    conformer_norm: str = option(
        "layer", kinds.choice("layer", "batch"), "Layer norm or batch norm after that convolution."
    )
    predictor_context: int = option(
        0, kinds.integer(0), "A transducer predicts from this many labels; with 0, from all of them by an LSTM."
    )
    chunk_frames: int = option(
        0, FRAMES, "Encode chunks of this many 10 ms frames, each on its own, so that the model can stream."
    )
    chunk_left_context: int = option(0, FRAMES, "Frames before a chunk that the encoder sees with it.")
    chunk_right_context: int = option(0, FRAMES, "Frames after a chunk that the encoder sees, and a stream waits for.")
    model: ModelOptions = group(ModelOptions)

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

    def own_errors(self) -> Iterator[str]:
        size, heads = self.model.transformer_model_size[0], self.model.transformer_attention_heads[0]
        if self.objective == "ctc" and self.ctc_weight:
            message = "--ctc-weight is for --objective attention, transducer or ctc-crf."
            yield Conflict(message, ["ctc_weight"], ["objective"])
        if self.conformer_kernel_size % 2 == 0:
            yield f"--conformer-kernel-size must be odd, not {self.conformer_kernel_size}."
        if self.model.encoder == "conformer" and size % (2 * heads):
            yield f"--encoder conformer needs a --transformer-model-size that is a multiple of twice the {heads} heads."
        yield from self.model.embedding_errors()

    def own_notes(self) -> Iterator[str]:
        if self.model.encoder != "conformer":
            yield from self.without_effect(
                f"with --encoder {self.model.encoder}", "conformer_kernel_size", "conformer_norm"
            )
        if self.objective != "transducer":
            yield from self.without_effect(f"with --objective {self.objective}", "predictor_context")
        if self.objective != "attention":
            yield from self.without_effect(f"with --objective {self.objective}", "decoder")
        if self.subsampling == 1:
            yield from self.without_effect("with --subsampling 1", "subsampling_channels")
        if not self.is_crf:
            yield from self.without_effect(f"with --objective {self.objective}", "crf_order", "crf_smoothing")
        if not self.reads_labels:
            yield from self.without_effect(f"with --objective {self.objective}", "embed_dropout")
        if self.objective == "attention" or self.model.encoder == "transformer":
            return
        unused = ["feed_forward_use_glu", "activation_type", "positional_embedding_type", "preprocess", "postprocess"]
        if self.model.encoder != "conformer":
            unused += ["attention_heads", "key_value_heads", "norm", "feed_forward_num_hidden"]
            unused += ["dropout_attention", "dropout_act"]
        names = [f"transformer_{name}" for name in unused]
        yield from self.without_effect("without Transformer layers", *names, "clamp_to_dtype")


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
        return bool(self.start.parent and ModelDir.open_for_training(self.start.parent).is_pretrained)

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
class RecognitionOptions(Options):
    """Search."""

    beam_size: int | None = option(
        None,
        kinds.integer(1),
        "Hypotheses to keep; 1 is greedy. By default 5, or 20 with an ARPA --lm or --lexicon.",
        "-b",
    )
    ctc_weight: float | None = option(
        None,
        kinds.real("from 0 to 1", lambda share: 0 <= share <= 1),
        "CTC's share of the score in a model that was trained with one. By default 0.5 beside attention, and 0.7 in a "
        "transducer's beam search. With 1, CTC decodes alone.",
    )
    batch_size: int = option(16, kinds.integer(1), "Recordings, or pieces or chunks of one, to encode at once.")
    max_piece_seconds: float | None = option(
        None,
        kinds.real("at least 0.5", lambda seconds: seconds >= 0.5),
        "Cut longer recordings at their quietest places. By default a quarter more than the longest in training; 30 "
        "for Whisper and 20 for wav2vec2.",
    )
    lm: str | None = option(
        None,
        kinds.FILE_OR_FOLDER,
        "An n-gram language model in ARPA format for CTC, or the folder of a language model for attention.",
    )
    lm_weight: float = option(0.5, kinds.NOT_NEGATIVE, "The weight of its natural log-probabilities.")
    word_bonus: float = option(0.0, kinds.real(), "Word insertion bonus: what each word adds to the score.")
    unknown_word_penalty: float = option(10.0, kinds.NOT_NEGATIVE, "What a word outside --lm costs on top of <unk>.")
    lexicon: str | None = option(
        None, kinds.INPUT_FILE, "Allow only these words: on each line a word and its output units, or a word alone."
    )
    label_lm_weight: float | None = option(
        None, kinds.NOT_NEGATIVE, "The weight of a CTC-CRF model's own n-gram of labels. By default 1, or 0 with --lm."
    )
    source_lang: str | None = option(
        None,
        kinds.NAME,
        "For Whisper: the spoken language. By default the one it was tuned on, or else it is detected.",
    )
    align: bool = option(
        False,
        kinds.SWITCH,
        "Forced alignment: find the times of a known transcript. That is the manifest's text, or a .txt file that is "
        "named with the audio or lies beside it.",
    )
    channel: int | None = same_as(RecordingOptions, "channel")
    encoding: str = encoding_option()

    def refuse_language(self) -> None:
        if self.source_lang:
            raise UserError("This speech model takes no --source-lang. Only Whisper is told the language.")

    @property
    def arpa(self) -> str | None:
        return None if self.lm and os.path.isdir(self.lm) else self.lm

    @property
    def beam(self) -> int:
        return self.beam_size or (20 if self.arpa or self.lexicon else 5)

    @property
    def scores_words(self) -> bool:
        return bool(self.arpa or self.lexicon or self.word_bonus)

    def own_errors(self) -> Iterator[str]:
        if not self.lm and (flags := self.changed("lm_weight", "unknown_word_penalty")):
            yield f"--lm is needed for {' and '.join(flags)}."
        searching = "beam_size", "ctc_weight", "lm", "word_bonus", "lexicon", "label_lm_weight"
        if self.align and (flags := self.changed(*searching)):
            yield f"--align searches for no words, so it takes no {' or '.join(flags)}."
        if self.lexicon and self.changed("unknown_word_penalty"):
            yield "--unknown-word-penalty is for words outside a vocabulary, which --lexicon forbids."

    def own_notes(self) -> Iterator[str]:
        if self.lm and not self.arpa:
            yield from self.without_effect("without an ARPA --lm", "unknown_word_penalty")
