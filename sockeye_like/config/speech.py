"""Settings for training a speech recogniser."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.chunks import ChunkOptions, ChunkTrainingOptions
from sockeye_like.config.model import ModelOptions
from sockeye_like.config.options import Change, Options, option


@dataclass(frozen=True, kw_only=True)
class RecordingOptions(Options):
    """Speech: recordings and features."""

    manifest: str | None = option(
        None, kinds.FILE_OR_FOLDER, "The training recordings and their text: TSV, CSV, JSON Lines or a Kaldi folder.",
        change=Change.PER_WORKER,
    )  # fmt: skip
    units: str = option(
        "char",
        kinds.choice("char", "word"),
        "What the model spells with, unless --subword or --subword-model is given.",
    )
    sample_rate: int | None = option(
        None,
        kinds.integer(2000, 192_000),
        "Resample to this. Unset: the commonest rate in the manifest, at most 16000.",
    )
    num_mel_bins: int = option(80, kinds.integer(4, 512), "Channels of the filterbank.")
    max_duration: float = option(30.0, kinds.POSITIVE, "Drop recordings of more seconds than this.")


@dataclass(frozen=True, kw_only=True)
class RecognizerOptions(ChunkOptions, ModelOptions):
    """Speech: model."""

    objective: str = option(
        "ctc", kinds.choice("ctc", "ctc-crf", "attention", "transducer"), "What is built on the encoder."
    )
    ctc_weight: float | None = option(
        None,
        kinds.FRACTION,
        "The share of a CTC loss beside that of attention or a transducer, unset 0; or the weight of one that is added "
        "to CTC-CRF's, unset 0.1.",
    )
    crf_order: int = option(3, kinds.integer(1, 8), "The order of CTC-CRF's n-gram model of labels.")
    crf_smoothing: str = option(
        "witten-bell",
        kinds.choice("witten-bell", "none"),
        "With none, that model allows only n-grams that it has seen.",
    )
    feature_normalization: str = option(
        "global",
        kinds.choice("global", "utterance", "none"),
        "Scale features by the training data's statistics; utterance takes each recording's own mean away.",
    )
    deltas: int = option(0, kinds.integer(0, 2), "Append the features' derivatives up to this order.")
    stack_frames: int = option(1, kinds.integer(1, 16), "Join this many frames into one.")
    subsampling: int = option(
        4, kinds.one_of(1, 2, 4, 8), "Convolutions before the encoder leave one frame in so many."
    )
    subsampling_channels: int = option(64, kinds.integer(1), "Channels of those convolutions.")
    conformer_kernel_size: int = option(15, kinds.integer(1), "Frames that a Conformer's convolution spans; odd.")
    conformer_norm: str = option("layer", kinds.choice("layer", "batch"), "What normalises that convolution's output.")
    predictor_context: int = option(
        0, kinds.integer(0), "A transducer predicts from this many labels; with 0, from all of them by an LSTM."
    )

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
        return 0.1 * self.is_crf if self.ctc_weight is None else self.ctc_weight

    @property
    def frames_in_one(self) -> int:
        """How many frames of features make one of the encoder's."""
        return self.stack_frames * self.subsampling

    def speech_faults(self) -> Iterator[str]:
        size, heads = self.transformer_model_size[0], self.transformer_attention_heads[0]
        if self.objective == "ctc" and self.ctc_weight:
            yield "--ctc-weight is for --objective attention, transducer or ctc-crf."
        if self.conformer_kernel_size % 2 == 0:
            yield f"--conformer-kernel-size must be odd, not {self.conformer_kernel_size}."
        if self.encoder == "conformer" and size % (2 * heads):
            yield f"--encoder conformer needs a --transformer-model-size that is a multiple of twice the {heads} heads."

    def speech_notes(self) -> Iterator[str]:
        if self.encoder != "conformer":
            yield from self.without_effect(f"with --encoder {self.encoder}", "conformer_kernel_size", "conformer_norm")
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
        if self.objective == "attention" or self.encoder == "transformer":
            return
        unused = ["feed_forward_use_glu", "activation_type", "positional_embedding_type", "preprocess", "postprocess"]
        if self.encoder != "conformer":
            unused += ["attention_heads", "feed_forward_num_hidden", "dropout_attention", "dropout_act"]
        names = [f"transformer_{name}" for name in unused]
        yield from self.without_effect("without Transformer layers", *names, "clamp_to_dtype")


@dataclass(frozen=True, kw_only=True)
class SpeechTrainingOptions(ChunkTrainingOptions):
    """Speech: validation, batches and augmentation."""

    validation_manifest: str | None = option(
        None, kinds.FILE_OR_FOLDER, "The validation recordings and their text.", change=Change.PER_WORKER
    )
    batch_frames: int = option(
        10_000, kinds.integer(1), "Frames of 10 ms in one worker's batch, padding included.", change=Change.ON_RESUME
    )
    speed_perturbation: float = option(
        0.0, kinds.real("from 0 to 0.5", lambda share: 0 <= share <= 0.5),
        "Play each recording faster or slower by up to this share, say 0.1.",
    )  # fmt: skip
    frequency_masks: int = option(0, kinds.integer(0), "SpecAugment: bands of channels to hide in each recording.")
    frequency_mask_share: float = option(0.2, kinds.FRACTION, "The widest band, as a share of the channels.")
    time_masks: int = option(0, kinds.integer(0), "SpecAugment: spans of frames to hide in each recording.")
    time_mask_share: float = option(0.05, kinds.FRACTION, "The longest span, as a share of the recording.")

    def own_notes(self) -> Iterator[str]:
        for axis in ("frequency", "time"):
            if not getattr(self, f"{axis}_masks"):
                yield from self.without_effect(f"without --{axis}-masks", f"{axis}_mask_share")
