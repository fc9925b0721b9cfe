"""An LSTM or GRU encoder, unidirectional or bidirectional."""

import torch
from torch import Tensor, nn

from sockeye_like.config.model import ModelOptions
from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.front_end import frames_at
from sockeye_like.nn.recurrence import CELLS


class _Layer(nn.Module):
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
        self.layers = nn.ModuleList(_Layer(size, *settings) for _ in range(options.num_layers[0]))
        self.final = nn.LayerNorm(size)

    def forward(self, states: Tensor, real: Tensor) -> list[Tensor]:
        """Each layer's output."""
        lengths, outputs = real.sum(1), [states]
        for layer in self.layers:
            outputs.append(layer(outputs[-1], lengths))
        return [*outputs[1:-1], self.final(outputs[-1])]
