"""Settings for the Transformer's shape and its loss."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, option

_SIZES = kinds.pair(kinds.integer(1))
_RATES = kinds.pair(kinds.FRACTION)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Model."""

    encoder: str = option(
        "transformer",
        kinds.choice("transformer", "rnn", "conformer"),
        "Type of the encoder; conformer is for speech.",
    )
    decoder: str = option(
        "transformer",
        kinds.choice("transformer", "ssru_transformer", "rnn"),
        "Type of the decoder, or of a language model. The last two have a recurrence in place of self-attention.",
    )
    rnn_cell_type: str = option("lstm", kinds.choice("lstm", "gru"), "The cell of an rnn encoder or decoder.")
    rnn_one_way: bool = option(False, kinds.SWITCH, "An rnn encoder reads only forwards.")
    num_layers: tuple[int, int] = option((6, 6), _SIZES, "Layers of the encoder and the decoder.")
    transformer_model_size: tuple[int, int] = option((512, 512), _SIZES, "Width of the hidden states.")
    transformer_attention_heads: tuple[int, int] = option((8, 8), _SIZES, "Heads of each attention layer.")
    transformer_feed_forward_num_hidden: tuple[int, int] = option(
        (2048, 2048), _SIZES, "Inner width of the feed-forward layers."
    )
    transformer_feed_forward_use_glu: bool = option(False, kinds.SWITCH, "Gate the feed-forward layers.")
    transformer_activation_type: tuple[str, str] = option(
        ("relu", "relu"), kinds.pair(kinds.choice("relu", "swish1", "gelu")), "Activation of the feed-forward layers."
    )
    transformer_positional_embedding_type: str = option(
        "fixed", kinds.choice("none", "fixed", "learned"), "How positions are added; fixed means sinusoids."
    )
    transformer_preprocess: tuple[str, str] = option(
        ("n", "n"), kinds.pair(kinds.letters("nd")), "Steps before each sublayer: n normalises, d drops out."
    )
    transformer_postprocess: tuple[str, str] = option(
        ("dr", "dr"), kinds.pair(kinds.letters("ndr")), "Steps after each sublayer: n, d, and r to add its input."
    )
    num_embed: tuple[int | None, int | None] = option(
        (None, None),
        _SIZES,
        "Width of the embeddings, which with concatenated target factors may be below the model size.",
    )
    weight_tying_type: str = option(
        "src_trg_softmax",
        kinds.choice("none", "src_trg_softmax", "src_trg", "trg_softmax"),
        "Which of the source embeddings, target embeddings and output layer are one matrix.",
    )
    embed_dropout: tuple[float, float] = option((0.0, 0.0), _RATES, "Dropout on the token embeddings.")
    transformer_dropout_attention: tuple[float, float] = option((0.1, 0.1), _RATES, "Dropout on attention weights.")
    transformer_dropout_act: tuple[float, float] = option((0.1, 0.1), _RATES, "Dropout after the activation.")
    transformer_dropout_prepost: tuple[float, float] = option(
        (0.1, 0.1), _RATES, "Dropout of the d steps, and on the input of each stack."
    )
    lhuc: tuple[str, ...] = option(
        (),
        kinds.several(kinds.choice("encoder", "decoder", "all")),
        "Add a gain to each output of these layers, and train nothing else.",
    )
    clamp_to_dtype: bool = option(
        False, kinds.SWITCH, "Clip the output of each sublayer to the finite range of its type.",
        change=Change.ON_RESUME,
    )  # fmt: skip

    @property
    def ties_embeddings(self) -> bool:
        return self.weight_tying_type.startswith("src_trg")

    @property
    def ties_output(self) -> bool:
        return self.weight_tying_type.endswith("softmax")

    @property
    def concatenates_target_factors(self) -> bool:
        return "concat" in getattr(self, "target_factors_combine", ())

    @property
    def brings_its_shape(self) -> bool:
        """Whether the sizes are those of a trained model, with any concatenated factors in them."""
        return bool(getattr(self, "finetune", None))

    def has_gains(self, side: int) -> bool:
        return bool({"all", ("encoder", "decoder")[side]} & set(self.lhuc))

    def own_notes(self) -> Iterator[str]:
        if self.encoder != "rnn":
            names = "rnn_one_way", *["rnn_cell_type"] * (self.decoder != "rnn")
            yield from self.without_effect(f"with --encoder {self.encoder} and --decoder {self.decoder}", *names)

    def own_faults(self) -> Iterator[str]:
        sizes = self.transformer_model_size
        if self.has_gains(0) and self.encoder != "transformer":
            yield f"--lhuc has no gains for --encoder {self.encoder}. Use --lhuc decoder."
        if self.encoder == "rnn" and not self.rnn_one_way and sizes[0] % 2:
            yield "--encoder rnn needs an even --transformer-model-size, half for each direction."
        for size, heads in dict.fromkeys(zip(sizes, self.transformer_attention_heads, strict=True)):
            if size % heads:
                yield f"--transformer-model-size {size} must be a multiple of --transformer-attention-heads {heads}."
        for size, embedding in dict.fromkeys(
            zip(sizes, self.num_embed[: 2 - self.concatenates_target_factors], strict=False)
        ):
            if embedding not in (None, size):
                yield f"--num-embed {embedding} must equal --transformer-model-size {size}. Leave it out."
        if self.transformer_positional_embedding_type == "fixed" and any(size % 2 for size in sizes):
            yield "--transformer-model-size must be even for fixed positional embeddings."

    def translation_faults(self) -> Iterator[str]:
        if self.encoder == "conformer":
            yield "--encoder conformer is only for --task speech."
        if self.ties_embeddings and len(set(self.transformer_model_size)) > 1 and not self.brings_its_shape:
            yield (
                f"--weight-tying-type {self.weight_tying_type} needs the same --transformer-model-size on both sides. "
                "Use trg_softmax or none."
            )


@dataclass(frozen=True, kw_only=True)
class LossOptions(Options):
    """Loss."""

    label_smoothing: float = option(0.1, kinds.FRACTION, "Share of each target's probability that is spread out.")
    label_smoothing_impl: str = option(
        "mxnet",
        kinds.choice("mxnet", "fairseq", "torch"),
        "mxnet and torch spread it over all tokens, fairseq over the wrong ones.",
    )
    r_drop: float = option(
        0.0, kinds.NOT_NEGATIVE, "Run each batch under two dropout masks, and penalise their disagreement this much."
    )
