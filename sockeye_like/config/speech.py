"""Settings that shape a prepared speech corpus, and those of a recognizer."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.data import SubwordOptions
from sockeye_like.config.model import ModelOptions
from sockeye_like.config.options import Change, Conflict, Options, group, option
from sockeye_like.config.runtime import encoding_option

FRAMES = kinds.integer(0, 6000)
SHARE = kinds.real("from 0 to 1", lambda share: 0 <= share <= 1)


@dataclass(frozen=True, kw_only=True)
class RecordingOptions(Options):
    """Speech: recordings and features."""

    manifest: tuple[str, ...] | None = option(
        None,
        kinds.several(kinds.FILE_OR_FOLDER),
        "Recordings to train on, with text: TSV, CSV, .xlsx, JSON Lines, lhotse cuts, or a Kaldi or audio folder.",
        change=Change.PER_WORKER,
    )
    channel: int | None = option(
        None, kinds.integer(0, 63), "Use this audio channel, counted from 0. By default the channels are averaged."
    )
    units: str = option(
        "char",
        kinds.choice("char", "word"),
        "The model's output units, unless --subword or --subword-model is given.",
    )
    sample_rate: int | None = option(
        None,
        kinds.integer(2000, 192_000),
        "Resample to this. By default the most common rate in the manifest, at most 16000.",
    )
    num_mel_bins: int = option(80, kinds.integer(4, 512), "Channels of the filterbank.")
    max_duration: float = option(30.0, kinds.POSITIVE, "Drop recordings of more seconds than this.")
    encoding: str = encoding_option()
    subwords: SubwordOptions = group(SubwordOptions)

    def own_errors(self) -> Iterator[str]:
        layer = max(self.origin(name).layer for name in ("subword", "subword_model"))
        overrides = self.given("units") and self.origin("units").layer > layer
        if (overrides or self.changed("units")) and (self.subwords.subword or self.subwords.subword_model):
            message = "--units and the subword flags exclude each other."
            yield Conflict(message, ["subword", "subword_model"], ["units"], mutual=True)

    def own_notes(self) -> Iterator[str]:
        if self.subwords.subword or self.subwords.subword_model:
            yield from self.without_effect("beside subwords", "units")


@dataclass(frozen=True, kw_only=True)
class ConditionOptions(Options):
    """Speech: noise, reverberation and gain."""

    gain_perturbation: float = option(
        0.0,
        kinds.real("from 0 to 60", lambda decibels: 0 <= decibels <= 60),
        "Make each recording louder or quieter by up to so many decibels.",
    )
    noise_share: float = option(0.0, SHARE, "The share of the recordings that get background noise.")
    noise_snr: tuple[float, float] = option(
        (5.0, 30.0),
        kinds.pair(kinds.real("from -30 to 100", lambda decibels: -30 <= decibels <= 100)),
        "The lowest and the highest signal-to-noise ratio, in decibels.",
    )
    noise_folder: str | None = option(
        None, kinds.INPUT_FOLDER, "Recordings of noise, in place of generated noise.", change=Change.PER_WORKER
    )
    reverberation_share: float = option(0.0, SHARE, "The share that get a room's reverberation.")
    telephone_share: float = option(0.0, SHARE, "The share that get the bandwidth of a telephone or of 8 kHz audio.")

    @property
    def flags_in_use(self) -> list[str]:
        return self.changed("gain_perturbation", "noise_share", "reverberation_share", "telephone_share")

    def own_errors(self) -> Iterator[str]:
        if not self.noise_share and (flags := self.changed("noise_snr", "noise_folder")):
            message = f"--noise-share is needed for {' and '.join(flags)}."
            yield Conflict(message, ["noise_snr", "noise_folder"], ["noise_share"])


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
