"""A transducer's prediction network."""

import torch
from torch import Tensor, nn

from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.embedding import TokenEmbedding


class Predictor(nn.Module):
    """An LSTM over all earlier labels, or a convolution over the last `context` of them."""

    def __init__(self, classes: int, size: int, layers: int, context: int, dropouts: tuple[float, float]) -> None:
        super().__init__()
        self.context = context
        self.embedding = TokenEmbedding(classes, size, dropouts[0])
        nn.init.normal_(self.embedding.weight)
        self.mixer = nn.Conv1d(size, size, context) if context else nn.LSTM(size, size, layers, batch_first=True)
        self.dropout = Dropout(dropouts[1])
        self.projection = nn.Linear(size, size, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """From the start symbol and the labels, (rows, positions, factors), to a state after each."""
        return self.advance(tokens, None)[0]

    def advance(self, tokens: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Also takes and gives what is remembered of earlier tokens, with the rows first."""
        embedded = self.embedding(tokens)
        if self.context:
            earlier = embedded.new_zeros(embedded.size(0), self.context - 1, embedded.size(2))
            window = torch.cat((earlier if memory is None else memory, embedded), 1)
            states, memory = self.mixer(window.mT).mT.relu(), window[:, embedded.size(1) :]
        else:
            cells = None if memory is None else memory.permute(1, 2, 0, 3).contiguous().unbind()
            states, cells = self.mixer(embedded, cells)
            memory = torch.stack(cells).permute(2, 0, 1, 3)
        return self.projection(self.dropout(states)), memory
