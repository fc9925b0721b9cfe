"""The Transformer's two stacks, and cached decoding. They take embedded inputs, so any front end can feed them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from sockeye_like.device import cuda
from sockeye_like.nn.attention import (
    Cache,
    CrossAttention,
    KeysAndValues,
    Rows,
    SelfAttention,
    causal_bias,
    packing_bias,
    rotary_angles,
)
from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.embedding import Positions, TokenEmbedding
from sockeye_like.nn.fast_paths import copy_for_decoding
from sockeye_like.nn.feed_forward import FeedForward, Lhuc
from sockeye_like.nn.norms import AddNorm
from sockeye_like.nn.options import ModelOptions
from sockeye_like.nn.recurrent import Recurrent, Ssru

ENCODER, DECODER = 0, 1


@dataclass(frozen=True)
class _Parts:
    """Builds layers in the shape of one side."""

    options: ModelOptions
    side: int

    @property
    def size(self) -> int:
        return self.options.transformer_model_size[self.side]

    def positions(self, count: int) -> Positions:
        is_recurrent = self.side == DECODER and self.options.decoder == "rnn"
        kind = "none" if is_recurrent else self.options.transformer_positional_embedding_type
        return Positions(kind, count, self.size)

    def input_dropout(self) -> Dropout:
        return Dropout(self.options.transformer_dropout_prepost[self.side])

    def before(self) -> AddNorm:
        return self._add_norm(self.options.transformer_preprocess[self.side])

    def after(self) -> AddNorm:
        return self._add_norm(self.options.transformer_postprocess[self.side])

    def self_attention(self) -> SelfAttention | Ssru | Recurrent:
        if self.side == ENCODER or self.options.decoder == "transformer":
            return SelfAttention(self.size, *self._attention_settings())
        return Recurrent(self.size, self.options.rnn_cell_type) if self.options.decoder == "rnn" else Ssru(self.size)

    def cross_attention(self) -> CrossAttention:
        return CrossAttention(self.size, self.options.transformer_model_size[ENCODER], *self._attention_settings())

    def feed_forward(self) -> FeedForward:
        return FeedForward(
            self.size,
            self.options.transformer_feed_forward_num_hidden[self.side],
            self.options.transformer_activation_type[self.side],
            self.options.transformer_feed_forward_use_glu,
            self.options.transformer_dropout_act[self.side],
        )

    def _add_norm(self, steps: str) -> AddNorm:
        dropout = self.options.transformer_dropout_prepost[self.side]
        return AddNorm(steps, self.size, dropout, self.options.clamp_to_dtype, self.options.transformer_norm)

    def _attention_settings(self) -> tuple[int, float, int | None]:
        return (
            self.options.transformer_attention_heads[self.side],
            self.options.transformer_dropout_attention[self.side],
            self.options.transformer_key_value_heads[self.side],
        )


class _Layer(nn.Module):
    def __init__(self, parts: _Parts) -> None:
        super().__init__()
        self.before_self_attention = parts.before()
        self.self_attention = parts.self_attention()
        self.after_self_attention = parts.after()
        self.before_feed_forward = parts.before()
        self.feed_forward = parts.feed_forward()
        self.after_feed_forward = parts.after()
        self.lhuc = Lhuc(parts.size) if parts.options.has_gains(parts.side) else None

    def _feed_forward(self, states: Tensor) -> Tensor:
        output: Tensor = self.after_feed_forward(self.feed_forward(self.before_feed_forward(states)), states)
        return output if self.lhuc is None else self.lhuc(output)


class EncoderLayer(_Layer):
    def forward(self, states: Tensor, bias: Tensor, angles: Tensor | None) -> Tensor:
        attended = self.self_attention(self.before_self_attention(states), bias, angles=angles)
        return self._feed_forward(self.after_self_attention(attended, states))


class DecoderLayer(_Layer):
    def __init__(self, parts: _Parts, attends: bool) -> None:
        super().__init__(parts)
        self.attends = attends
        if attends:
            self.before_cross_attention = parts.before()
            self.cross_attention = parts.cross_attention()
            self.after_cross_attention = parts.after()

    def forward(
        self,
        states: Tensor,
        memory: Tensor,
        bias: Tensor | None,
        angles: Tensor | None,
        cache: Cache | None,
        self_bias: Tensor | None = None,
    ) -> Tensor:
        """`bias` is for the memory. A `self_bias` must also hide the future."""
        normed = self.before_self_attention(states)
        if isinstance(self.self_attention, SelfAttention):
            attended = self.self_attention(normed, self_bias, causal=self_bias is None, angles=angles, cache=cache)
        else:
            attended = self.self_attention(normed, cache)
        states = self.after_self_attention(attended, states)
        if self.attends:
            attended = self.cross_attention(self.before_cross_attention(states), memory, bias, cache)
            states = self.after_cross_attention(attended, states)
        return self._feed_forward(states)


class _Stack(nn.Module):
    def __init__(self, parts: _Parts, max_positions: int, layer: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.positions = parts.positions(max_positions)
        self.dropout = parts.input_dropout()
        self.layers = nn.ModuleList(layer() for _ in range(parts.options.num_layers[parts.side]))
        self.final = parts.before()
        self._is_rotary = parts.options.transformer_positional_embedding_type == "rotary"
        self._head_size = parts.size // parts.options.transformer_attention_heads[parts.side]

    def _angles(self, embedded: Tensor, position: int | None = None) -> Tensor | None:
        return rotary_angles(embedded, self._head_size, position) if self._is_rotary else None


class Encoder(_Stack):
    def __init__(self, options: ModelOptions, max_positions: int) -> None:
        parts = _Parts(options, ENCODER)
        super().__init__(parts, max_positions, lambda: EncoderLayer(parts))

    def forward(self, embedded: Tensor, bias: Tensor, packed: Tensor | None = None) -> list[Tensor]:
        """Each layer's output. `packed` is as in `Positions`."""
        outputs, angles = [self.dropout(self.positions(embedded, None, packed))], self._angles(embedded)
        if packed is not None:
            bias = bias + packing_bias(packed, packed, bias.dtype)
        for layer in self.layers:
            outputs.append(layer(outputs[-1], bias, angles))
        return [*outputs[1:-1], self.final(outputs[-1])]


class Decoder(_Stack):
    def __init__(self, options: ModelOptions, max_positions: int, attends: bool = True) -> None:
        """Unless it `attends` to an encoder, it ignores the memory that it is given."""
        parts = _Parts(options, DECODER)
        super().__init__(parts, max_positions, lambda: DecoderLayer(parts, attends))

    def forward(
        self,
        embedded: Tensor,
        memory: Tensor,
        bias: Tensor | None,
        position: int | None = None,
        caches: Sequence[Cache] = (),
        packed: Tensor | None = None,
    ) -> Tensor:
        """Decode whole sequences, or (rows, size) embeddings at one `position`, with a cache for each layer."""
        states, angles = self.dropout(self.positions(embedded, position, packed)), self._angles(embedded, position)
        # A layer that a user has wrapped may not take the further argument.
        more = [] if packed is None else [packing_bias(packed, packed, states.dtype) + causal_bias(states[:, None])]
        for number, layer in enumerate(self.layers):
            states = layer(states, memory, bias, angles, caches[number] if caches else None, *more)
        output: Tensor = self.final(states)
        return output


class CachedDecoder:
    """Starts decodings with the weights as they are now. Make a new one after they change."""

    def __init__(self, embedding: TokenEmbedding, decoder: Decoder) -> None:
        # A user may have wrapped a layer, or its attention.
        self._attentions = [
            next((part for part in layer.modules() if isinstance(part, CrossAttention)), None)
            for layer in decoder.layers
        ]
        # The SSRU keeps torch's products: the fast ones round differently, which would change a model's scores.
        self.embedding, self.decoder = copy_for_decoding(embedding), copy_for_decoding(decoder, unchanged=(Ssru,))

    def start(self, memory: Tensor, bias: Tensor) -> "_Decoding":
        projections: list[KeysAndValues | None] = []
        for attention in self._attentions:
            if attention:
                keys, values = attention.project(memory)
                projections.append((keys.contiguous(), values.contiguous()))
            else:
                projections.append(None)
        return _Decoding(self, memory, bias, projections)


class _Decoding:
    """One batch in the middle of decoding: the `Decoding` protocol of the text families."""

    def __init__(
        self, model: CachedDecoder, memory: Tensor, bias: Tensor, projections: Sequence[KeysAndValues | None]
    ) -> None:
        rows = Rows(range(len(memory)), [1] * len(memory), memory.device)
        self._model, self._memory, self._position = model, memory, 0
        # Attention is faster without a bias, and a single sentence seldom has padding to hide.
        self._bias = bias if len(memory) > 1 or bias.any() else None
        self._selection: tuple[tuple[int, ...], ...] = ()
        self.caches = [Cache(rows, projection) for projection in projections]

    def step(self, tokens: Tensor) -> Tensor:
        embedded = self._model.embedding(tokens.view(tokens.shape[0], -1))
        hidden: Tensor = self._model.decoder(embedded, self._memory, self._bias, self._position, self.caches)
        self._position += 1
        return hidden

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        selection = tuple(rows), tuple(widths)
        # Greedy search makes the same selection until a sentence ends.
        if selection == self._selection and all(widths):
            return
        self._selection, device = selection, self._memory.device
        chosen = Rows(rows, [width for width in widths if width], device)
        for cache in self.caches:
            cache.rows = chosen
        if not all(widths):
            staying = cuda.indices([sentence for sentence, width in enumerate(widths) if width], device)
            self._bias = None if self._bias is None else self._bias.index_select(0, staying)
            for cache in self.caches:
                if cache.memory is not None:
                    cache.memory = cache.memory[0].index_select(0, staying), cache.memory[1].index_select(0, staying)
