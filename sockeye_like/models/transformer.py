"""The Transformer's two stacks. They take embedded inputs, so any front end can feed them."""

from dataclasses import dataclass

from torch import Tensor, nn

from sockeye_like.config.model import ModelOptions
from sockeye_like.nn.attention import CrossAttention, SelfAttention
from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.embedding import Positions
from sockeye_like.nn.feed_forward import FeedForward
from sockeye_like.nn.lhuc import Lhuc
from sockeye_like.nn.process import Process
from sockeye_like.nn.recurrence import Recurrent, Ssru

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
        return Positions(
            "none" if is_recurrent else self.options.transformer_positional_embedding_type, count, self.size
        )

    def input_dropout(self) -> Dropout:
        return Dropout(self.options.transformer_dropout_prepost[self.side])

    def before(self) -> Process:
        return self._process(self.options.transformer_preprocess[self.side])

    def after(self) -> Process:
        return self._process(self.options.transformer_postprocess[self.side])

    def self_attention(self) -> SelfAttention | Ssru | Recurrent:
        if self.side == DECODER and self.options.decoder != "transformer":
            return (
                Recurrent(self.size, self.options.rnn_cell_type) if self.options.decoder == "rnn" else Ssru(self.size)
            )
        return SelfAttention(self.size, *self._heads_and_dropout())

    def cross_attention(self) -> CrossAttention:
        return CrossAttention(self.size, self.options.transformer_model_size[ENCODER], *self._heads_and_dropout())

    def feed_forward(self) -> FeedForward:
        return FeedForward(
            self.size,
            self.options.transformer_feed_forward_num_hidden[self.side],
            self.options.transformer_activation_type[self.side],
            self.options.transformer_feed_forward_use_glu,
            self.options.transformer_dropout_act[self.side],
        )

    def _process(self, steps: str) -> Process:
        dropout = self.options.transformer_dropout_prepost[self.side]
        return Process(steps, self.size, dropout, self.options.clamp_to_dtype)

    def _heads_and_dropout(self) -> tuple[int, float]:
        options = self.options
        return options.transformer_attention_heads[self.side], options.transformer_dropout_attention[self.side]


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
        return self.lhuc(output) if self.lhuc else output


class EncoderLayer(_Layer):
    def forward(self, states: Tensor, bias: Tensor) -> Tensor:
        attended = self.self_attention(self.before_self_attention(states), bias)
        return self._feed_forward(self.after_self_attention(attended, states))


class DecoderLayer(_Layer):
    def __init__(self, parts: _Parts, attends: bool) -> None:
        super().__init__(parts)
        self.attends = attends
        if attends:
            self.before_cross_attention = parts.before()
            self.cross_attention = parts.cross_attention()
            self.after_cross_attention = parts.after()

    def forward(self, states: Tensor, memory: Tensor, bias: Tensor) -> Tensor:
        attended = self.self_attention(self.before_self_attention(states), causal=True)
        states = self.after_self_attention(attended, states)
        if not self.attends:
            return self._feed_forward(states)
        attended = self.cross_attention(self.before_cross_attention(states), self.cross_attention.project(memory), bias)
        return self._feed_forward(self.after_cross_attention(attended, states))


class Encoder(nn.Module):
    def __init__(self, options: ModelOptions, max_positions: int) -> None:
        super().__init__()
        parts = _Parts(options, ENCODER)
        self.positions = parts.positions(max_positions)
        self.dropout = parts.input_dropout()
        self.layers = nn.ModuleList(EncoderLayer(parts) for _ in range(options.num_layers[ENCODER]))
        self.final = parts.before()

    def forward(self, embedded: Tensor, bias: Tensor) -> list[Tensor]:
        """Each layer's output."""
        outputs = [self.dropout(self.positions(embedded))]
        for layer in self.layers:
            outputs.append(layer(outputs[-1], bias))
        return [*outputs[1:-1], self.final(outputs[-1])]


class Decoder(nn.Module):
    def __init__(self, options: ModelOptions, max_positions: int, attends: bool = True) -> None:
        """One that `attends` to no encoder ignores the memory that it is given."""
        super().__init__()
        parts = _Parts(options, DECODER)
        self.positions = parts.positions(max_positions)
        self.dropout = parts.input_dropout()
        self.layers = nn.ModuleList(DecoderLayer(parts, attends) for _ in range(options.num_layers[DECODER]))
        self.final = parts.before()

    def forward(self, embedded: Tensor, memory: Tensor, bias: Tensor) -> Tensor:
        states = self.dropout(self.positions(embedded))
        for layer in self.layers:
            states = layer(states, memory, bias)
        output: Tensor = self.final(states)
        return output
