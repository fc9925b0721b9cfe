"""The Transformer decoder one position at a time, with cached keys and values. States are (rows, size)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from sockeye_like.models.transformer import Decoder, DecoderLayer
from sockeye_like.nn.attention import KeysAndValues, SelfAttention
from sockeye_like.nn.embedding import TokenEmbedding
from sockeye_like.nn.frozen import frozen_feed_forward, frozen_linear, frozen_process
from sockeye_like.nn.grouping import Grouping


class IncrementalDecoder:
    """Holds the weights as they are now, so make a new one after they change. Threads may share it."""

    def __init__(self, embedding: TokenEmbedding, decoder: Decoder, output: nn.Module) -> None:
        self.embedding = embedding
        self.positions = decoder.positions
        self.layers = [_Layer(layer) for layer in decoder.layers if isinstance(layer, DecoderLayer)]
        self.final = frozen_process(decoder.final)
        self._output = frozen_linear(output)

    def log_probabilities(self, hidden: Tensor) -> Tensor:
        return self._output(hidden).log_softmax(-1, dtype=torch.float32)


class Decoding:
    """One batch on its way. It starts with a row for each sentence of `memory`."""

    def __init__(self, decoder: IncrementalDecoder, memory: Tensor, bias: Tensor) -> None:
        self._decoder = decoder
        self._memory = [layer.cross.project(memory).contiguous() for layer in decoder.layers if layer.cross]
        self._bias = bias
        self._grouping = Grouping([1] * len(memory), memory.device)
        #: For each layer, (positions, rows, 2, heads, head size), or the state of its recurrence
        self._past: list[Tensor | None] = [None] * len(decoder.layers)
        #: The rows to go on with. Picking them is put off until the past grows, which has to copy it anyway.
        self._rows = torch.arange(len(memory), device=memory.device)
        self._position = 0

    def step(self, tokens: Tensor) -> Tensor:
        """From the newest token of each row to the next one's log-probabilities. With factors it is (rows, factors)."""
        decoder = self._decoder
        states = decoder.positions.at(decoder.embedding.forward(tokens.view(len(tokens), -1)), self._position)
        for index, layer in enumerate(decoder.layers):
            states, self._past[index] = layer.attend_to_past(states, self._past[index], self._rows)
            if layer.cross:
                states = layer.cross.attend(states, self._memory[index], self._bias, self._grouping)
            states = layer.feed_forward(states)
        self._position += 1
        self.hidden = decoder.final(states, states)
        return decoder.log_probabilities(self.hidden)

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        """After each step: go on with these rows, of which each sentence in turn has so many."""
        device = self._bias.device
        self._rows = torch.tensor(rows, device=device)
        if not all(widths):
            staying = torch.tensor([sentence for sentence, width in enumerate(widths) if width], device=device)
            self._memory = [memory.select(staying) for memory in self._memory]
            self._bias = self._bias.index_select(0, staying)
        self._grouping = Grouping([width for width in widths if width], device)


class _Layer:
    def __init__(self, layer: DecoderLayer) -> None:
        own = layer.self_attention
        self._advance = None if isinstance(own, SelfAttention) else own.advance
        if isinstance(own, SelfAttention):
            self._heads = own.heads, own.head_size
            self._query_key_value, self._own_output = frozen_linear(own.query_key_value), frozen_linear(own.output)
        self.cross = _Cross(layer) if layer.attends else None
        self._feed_forward, self._lhuc = frozen_feed_forward(layer.feed_forward), layer.lhuc
        self._before_own = frozen_process(layer.before_self_attention)
        self._after_own = frozen_process(layer.after_self_attention)
        self._before_feed_forward = frozen_process(layer.before_feed_forward)
        self._after_feed_forward = frozen_process(layer.after_feed_forward)

    def attend_to_past(self, states: Tensor, past: Tensor | None, rows: Tensor) -> tuple[Tensor, Tensor]:
        if self._advance:
            read, past = self._advance(
                self._before_own(states, states), None if past is None else past.index_select(0, rows)
            )
            return self._after_own(read, states), past
        projected = self._query_key_value(self._before_own(states, states)).view(-1, 3, *self._heads)
        queries, newest = projected.split_with_sizes((1, 2), 1)
        seen = newest.new_empty((1 if past is None else past.shape[0] + 1, *newest.shape))
        if past is not None:
            torch.index_select(past, 1, rows, out=seen[:-1])
        seen[-1] = newest
        keys, values = seen.permute(2, 1, 3, 0, 4).unbind()
        context = scaled_dot_product_attention(queries.transpose(1, 2), keys, values)
        return self._after_own(self._own_output(context.flatten(1)), states), seen

    def feed_forward(self, states: Tensor) -> Tensor:
        output = self._after_feed_forward(self._feed_forward(self._before_feed_forward(states, states)), states)
        return self._lhuc.forward(output) if self._lhuc else output


class _Cross:
    def __init__(self, layer: DecoderLayer) -> None:
        cross = layer.cross_attention
        self.project, self._heads = cross.project, (cross.heads, cross.head_size)
        self._query, self._output = frozen_linear(cross.query), frozen_linear(cross.output)
        self._before, self._after = map(frozen_process, (layer.before_cross_attention, layer.after_cross_attention))

    def attend(self, states: Tensor, memory: KeysAndValues, bias: Tensor, grouping: Grouping) -> Tensor:
        """To the memory a sentence's hypotheses are just so many queries, so it is kept once a sentence."""
        queries = grouping.spread(self._query(self._before(states, states)), self._heads)
        context = scaled_dot_product_attention(queries.transpose(1, 2), memory.keys, memory.values, bias)
        return self._after(self._output(grouping.collect(context.transpose(1, 2))), states)
