"""Recurrent layers: an LSTM or GRU encoder, and the layers that replace a decoder's self-attention.

States are (rows, positions, size). With a cache they are those of the newest position alone, (rows, size).
"""

from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.nn.attention import Cache
from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.front_end import frames_at
from sockeye_like.nn.options import ModelOptions

CELLS: dict[str, type[nn.LSTM | nn.GRU]] = {"lstm": nn.LSTM, "gru": nn.GRU}


# It is a custom operator, because a trace cannot record a loop whose length varies.
@torch.library.custom_op("sockeye_like::running_mix", mutates_args=())
def _running_mix(kept: Tensor, added: Tensor) -> Tensor:
    """Along the second axis, ``result[t] = kept[t] * result[t - 1] + added[t]``."""
    result = added.clone(memory_format=torch.contiguous_format)
    steps = result.unbind(1)
    for before, now, share in zip(steps, steps[1:], kept.unbind(1)[1:], strict=False):
        now.addcmul_(share, before)
    return result


def _running_mix_backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, Tensor]:
    kept, result = ctx.saved_tensors
    of_added = _running_mix(kept.roll(-1, 1).flip(1), incoming.flip(1)).flip(1)
    return of_added * nn.functional.pad(result[:, :-1], (0, 0, 1, 0)), of_added


_running_mix.register_fake(lambda kept, added: added.new_empty(added.shape))
_running_mix.register_autograd(
    _running_mix_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], output)
)


class Ssru(nn.Module):
    """The simpler simple recurrent unit (Kim et al., 2019)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.forget_gate = nn.Linear(size, size)
        self.linear = nn.Linear(size, size, bias=False)

    def forward(self, states: Tensor, cache: Cache | None = None) -> Tensor:
        if cache is None:
            kept = self.forget_gate(states).float().sigmoid()
            return torch.relu(_running_mix(kept, (1 - kept) * self.linear(states))).to(states.dtype)
        new, before = self.linear(states), cache.recurrent_state()
        kept = self.forget_gate(states).sigmoid()
        cells = new.lerp(torch.zeros_like(new) if before is None else before, kept)
        cache.past = cells
        return torch.relu(cells)


class Recurrent(nn.Module):
    def __init__(self, size: int, cell: str) -> None:
        super().__init__()
        self.cells = CELLS[cell](size, size, batch_first=True)

    def forward(self, states: Tensor, cache: Cache | None = None) -> Tensor:
        if cache is None:
            output: Tensor = self.cells(states)[0].to(states.dtype)
            return output
        # (rows, 1 or 2, size): the hidden state, and an LSTM's cell
        state = cache.recurrent_state()
        before = [torch.zeros_like(states)] * 2 if state is None else state.unbind(1)
        weights: Any = self.cells.all_weights[0]
        if isinstance(self.cells, nn.GRU):
            after: tuple[Tensor, ...] = (torch.gru_cell(states, before[0], *weights),)
        else:
            after = torch.lstm_cell(states, tuple(before), *weights)
        cache.past = torch.stack(after, 1)
        return after[0]


class _EncoderLayer(nn.Module):
    def __init__(self, size: int, cell: str, bidirectional: bool, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(size)
        self.onward = CELLS[cell](size, size // 2 if bidirectional else size, batch_first=True)
        self.backward = CELLS[cell](size, size // 2, batch_first=True) if bidirectional else None
        self.dropout = Dropout(dropout)

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        normed = self.norm(states)
        read = self.onward(normed)[0]
        if self.backward is not None:
            # Each row is reversed within its own length, so its padding is read last. Packing cannot be traced.
            mirror = lengths[:, None] - 1 - torch.arange(states.size(1), device=states.device)
            back = frames_at(self.backward(frames_at(normed, mirror, lengths))[0], mirror, lengths)
            read = torch.cat((read, back), 2)
        output: Tensor = self.dropout(read.to(states.dtype), states)
        return output


class RecurrentEncoder(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        self.size = size = options.transformer_model_size[0]
        settings = options.rnn_cell_type, not options.rnn_one_way, options.transformer_dropout_prepost[0]
        self.layers = nn.ModuleList(_EncoderLayer(size, *settings) for _ in range(options.num_layers[0]))
        self.final = nn.LayerNorm(size)

    def forward(self, states: Tensor, real: Tensor) -> list[Tensor]:
        """Each layer's output."""
        lengths, outputs = real.sum(1), [states]
        for layer in self.layers:
            outputs.append(layer(outputs[-1], lengths))
        return [*outputs[1:-1], self.final(outputs[-1])]
