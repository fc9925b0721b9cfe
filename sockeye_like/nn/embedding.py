"""Token and position embeddings."""

import torch
from torch import Tensor, nn

from sockeye_like.nn.dropout import Dropout


class TokenEmbedding(nn.Module):
    def __init__(self, vocabulary_size: int, size: int, dropout: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocabulary_size, size).uniform_(-0.07, 0.07))
        self.dropout = Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        """`tokens` is (rows, positions, factors); the first factor is the word."""
        embedded: Tensor = self.dropout(nn.functional.embedding(tokens[:, :, 0], self.weight))
        return embedded


class Positions(nn.Module):
    """Scales embeddings by the root of their size and adds positions. Those past the table take its last row."""

    weight: Tensor | None

    def __init__(self, kind: str, count: int, size: int) -> None:
        super().__init__()
        self.scale: float = size**0.5
        self.last = count - 1
        if kind == "learned":
            self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(count, size)))
        else:
            self.register_buffer("weight", sinusoids(count, size) if kind == "fixed" else None)

    def forward(self, embedded: Tensor) -> Tensor:
        if self.weight is None:
            return embedded * self.scale
        positions = torch.arange(embedded.size(1), device=embedded.device).clamp(max=self.last)
        table = nn.functional.embedding(positions, self.weight).to(embedded.dtype)
        return torch.add(table, embedded, alpha=self.scale)

    def at(self, embedded: Tensor, position: int) -> Tensor:
        """For embeddings that all stand at one position."""
        if self.weight is None:
            return embedded * self.scale
        return torch.add(self.weight[min(position, self.last)], embedded, alpha=self.scale)


def sinusoids(count: int, size: int) -> Tensor:
    """All sines, then all cosines."""
    angles = torch.arange(count)[:, None] / 10000 ** (2 * torch.arange(size // 2) / size)
    return torch.cat((angles.sin(), angles.cos()), 1)
