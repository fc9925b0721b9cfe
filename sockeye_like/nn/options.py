"""Settings for the shape of a model, and for its adapters."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, having, option, strictly, using

_SIZES = kinds.pair(kinds.integer(1))
_RATES = kinds.pair(kinds.FRACTION)
_LORA = strictly(using("lora_rank"))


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
    rnn_cell_type: str = option(
        "lstm", kinds.choice("lstm", "gru"), "The cell of an rnn encoder or decoder.",
        requires=having("an rnn encoder or decoder", lambda model: "rnn" in (model.encoder, model.decoder)),
    )  # fmt: skip
    rnn_one_way: bool = option(
        False, kinds.SWITCH, "Make an rnn encoder unidirectional.", requires=using("encoder", "rnn")
    )
    num_layers: tuple[int, int] = option((6, 6), _SIZES, "Layers of the encoder and the decoder.")
    transformer_model_size: tuple[int, int] = option((512, 512), _SIZES, "Width of the hidden states.")
    transformer_attention_heads: tuple[int, int] = option((8, 8), _SIZES, "Heads of each attention layer.")
    transformer_key_value_heads: tuple[int | None, int | None] = option(
        (None, None), _SIZES, "Grouped-query attention: the heads share this many keys and values. By default one each."
    )
    transformer_feed_forward_num_hidden: tuple[int, int] = option(
        (2048, 2048), _SIZES, "Inner width of the feed-forward layers."
    )
    transformer_feed_forward_use_glu: bool = option(
        False, kinds.SWITCH, "Use gated linear units in the feed-forward layers."
    )
    transformer_activation_type: tuple[str, str] = option(
        ("relu", "relu"), kinds.pair(kinds.choice("relu", "swish1", "gelu")), "Activation of the feed-forward layers."
    )
    transformer_positional_embedding_type: str = option(
        "fixed",
        kinds.choice("none", "fixed", "learned", "rotary"),
        "Position embeddings: fixed means sinusoids, and rotary (RoPE) rotates queries and keys.",
    )
    transformer_norm: str = option("layer", kinds.choice("layer", "rms"), "Normalize with LayerNorm or RMSNorm.")
    transformer_preprocess: tuple[str, str] = option(
        ("n", "n"), kinds.pair(kinds.letters("nd")), "Steps before each sublayer: n normalizes, d is dropout."
    )
    transformer_postprocess: tuple[str, str] = option(
        ("dr", "dr"),
        kinds.pair(kinds.letters("ndr")),
        "Steps after each sublayer: n, d, and r for the residual connection.",
    )
    num_embed: tuple[int | None, int | None] = option(
        (None, None),
        _SIZES,
        "Width of the embeddings, which with concatenated target factors may be below the model size.",
    )
    weight_tying_type: str = option(
        "src_trg_softmax",
        kinds.choice("none", "src_trg_softmax", "src_trg", "trg_softmax"),
        "Which of the source embeddings, target embeddings and output layer share their weights.",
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
        "Learning hidden unit contributions: add a gain to each output of these layers, and train nothing else.",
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

    def least_parameters(self, side: int, positions: int = 0) -> int:
        """A lower bound for one stack, known before anything is built."""
        size, inner_size = self.transformer_model_size[side], self.transformer_feed_forward_num_hidden[side]
        if (self.encoder, self.decoder)[side] == "rnn":
            return self.num_layers[side] * 2 * size * size
        table = positions if self.transformer_positional_embedding_type in ("fixed", "learned") else 0
        return size * (self.num_layers[side] * 2 * (size + inner_size) + table)

    def has_gains(self, side: int) -> bool:
        return bool({"all", ("encoder", "decoder")[side]} & set(self.lhuc))

    def extra_errors(self) -> Iterator[str]:
        sizes = self.transformer_model_size
        if self.has_gains(0) and self.encoder != "transformer":
            yield f"--lhuc has no gains for --encoder {self.encoder}. Use --lhuc decoder."
        if self.encoder == "rnn" and not self.rnn_one_way and sizes[0] % 2:
            yield "--encoder rnn needs an even --transformer-model-size, half for each direction."
        for size, heads in dict.fromkeys(zip(sizes, self.transformer_attention_heads, strict=True)):
            if size % heads:
                yield f"--transformer-model-size {size} must be a multiple of --transformer-attention-heads {heads}."
            elif self.transformer_positional_embedding_type == "rotary" and size // heads % 2:
                yield f"Rotary positions need heads of an even width, not {size} / {heads}."
        for heads, shared in dict.fromkeys(
            zip(self.transformer_attention_heads, self.transformer_key_value_heads, strict=True)
        ):
            if heads % (shared or heads):
                yield (
                    f"--transformer-attention-heads {heads} must be a multiple of "
                    f"--transformer-key-value-heads {shared}."
                )
        if self.transformer_positional_embedding_type == "fixed" and any(size % 2 for size in sizes):
            yield "--transformer-model-size must be even for fixed positional embeddings."

    def embedding_errors(self, concatenates_target_factors: bool = False) -> Iterator[str]:
        """The task reports these errors, since it knows the factors."""
        embeddings = self.num_embed[:1] if concatenates_target_factors else self.num_embed
        for size, embedding in dict.fromkeys(zip(self.transformer_model_size, embeddings, strict=False)):
            if embedding not in (None, size):
                yield f"--num-embed {embedding} must equal --transformer-model-size {size}. Leave it out."


@dataclass(frozen=True, kw_only=True)
class LoraOptions(Options):
    """LoRA."""

    lora_rank: int | None = option(None, kinds.integer(1), "Freeze the model, and train LoRA adapters of this rank.")
    lora_alpha: float | None = option(
        None, kinds.POSITIVE, "An adapter's output is scaled by this over the rank. By default twice the rank.",
        requires=_LORA,
    )  # fmt: skip
    lora_dropout: float = option(0.0, kinds.FRACTION, "Dropout on the input of each adapter.", requires=_LORA)
    lora_targets: tuple[str, ...] = option(
        (),
        kinds.several(kinds.NAME),
        "The endings of the names of the layers to adapt, such as q_proj; * matches anything. By default every linear "
        "layer but the output layer.",
        requires=_LORA,
    )
    lora_base_dtype: str = option(
        "float32",
        kinds.choice("float32", "bfloat16", "nf4"),
        "Number type of a pretrained model's frozen weights. bfloat16 halves their memory. nf4 is QLoRA: four bits.",
        requires=_LORA,
    )

    @property
    def loaded_as(self) -> str:
        """The number type of the frozen weights, as far as they are not quantized."""
        return "bfloat16" if self.lora_base_dtype == "nf4" else self.lora_base_dtype

    @property
    def alpha(self) -> float:
        return self.lora_alpha or 2.0 * (self.lora_rank or 0)
