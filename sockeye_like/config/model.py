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
        kinds.choice("transformer", "conformer", "lstm", "blstm"),
        "Type of the encoder. All but the first are for speech; blstm reads in both directions.",
    )
    decoder: str = option("transformer", kinds.choice("transformer", "ssru_transformer"), "Type of the decoder.")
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
        (None, None), _SIZES, "Width of the embeddings, which follows the model size and must equal it."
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

    def own_faults(self) -> Iterator[str]:
        if self.decoder == "ssru_transformer":
            yield "--decoder ssru_transformer is not supported: this release has no SSRU."
        sizes = self.transformer_model_size
        for size, heads in dict.fromkeys(zip(sizes, self.transformer_attention_heads, strict=True)):
            if size % heads:
                yield f"--transformer-model-size {size} must be a multiple of --transformer-attention-heads {heads}."
        for size, embedding in dict.fromkeys(zip(sizes, self.num_embed, strict=True)):
            if embedding not in (None, size):
                yield f"--num-embed {embedding} must equal --transformer-model-size {size}. Leave it out."
        if self.transformer_positional_embedding_type == "fixed" and any(size % 2 for size in sizes):
            yield "--transformer-model-size must be even for fixed positional embeddings."

    def translation_faults(self) -> Iterator[str]:
        if self.encoder != "transformer":
            yield f"--encoder {self.encoder} is only for --task speech."
        if self.ties_embeddings and len(set(self.transformer_model_size)) > 1:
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
