"""Token and position embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sockeye_like.nn.dropout import Dropout


@dataclass(frozen=True)
class Factor:
    vocabulary_size: int
    size: int
    #: average, sum or concat
    combine: str
    #: Whether it shares the embedding table of the words
    is_shared: bool

    def __post_init__(self) -> None:
        if not all(isinstance(size, int) and size > 0 for size in (self.vocabulary_size, self.size)):
            raise ValueError(f"a factor cannot have {self.vocabulary_size!r} rows of size {self.size!r}")


class TokenEmbedding(nn.Module):
    def __init__(self, vocabulary_size: int, size: int, dropout: float, factors: Sequence[Factor] = ()) -> None:
        """`size` includes the concatenated factors."""
        super().__init__()
        self.factors = factors
        concatenated = sum(factor.size for factor in factors if factor.combine == "concat")
        self.weight = _table(vocabulary_size, size - concatenated)
        for number, factor in enumerate(factors):
            if not factor.is_shared:
                self.register_parameter(f"factor_{number}", _table(factor.vocabulary_size, factor.size))
        self.dropout = Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        """The last axis of `tokens` holds a word and its factors."""
        embedded = nn.functional.embedding(tokens[..., 0], self.weight)
        if self.factors:
            embedded = self._with_factors(embedded, tokens)
        output: Tensor = self.dropout(embedded)
        return output

    def _with_factors(self, embedded: Tensor, tokens: Tensor) -> Tensor:
        parts: dict[str, list[Tensor]] = {"average": [], "sum": [], "concat": []}
        for number, factor in enumerate(self.factors):
            table = self.weight if factor.is_shared else getattr(self, f"factor_{number}")
            parts[factor.combine].append(nn.functional.embedding(tokens[..., number + 1], table))
        if parts["average"]:
            embedded = torch.stack([embedded, *parts["average"]]).mean(0)
        embedded = sum(parts["sum"], embedded)
        return torch.cat([embedded, *parts["concat"]], -1) if parts["concat"] else embedded


def _table(rows: int, size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, size).uniform_(-0.07, 0.07))


class Positions(nn.Module):
    """Scales embeddings by the root of their size and adds positions. Those past the table take its last row.

    The kinds none and rotary have no table: rotary positions are applied in self-attention.
    """

    weight: Tensor | None

    def __init__(self, kind: str, count: int, size: int) -> None:
        super().__init__()
        self.scale: float = size**0.5
        self.last = count - 1
        if kind == "learned":
            self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(count, size)))
        else:
            self.register_buffer("weight", sinusoids(count, size) if kind == "fixed" else None)

    def forward(self, embedded: Tensor, position: int | None = None, packed: Tensor | None = None) -> Tensor:
        """`embedded` is (rows, positions, size), or (rows, size) if all of it stands at one `position`.

        `packed` has each token's position in its sentence, where a row holds several.
        """
        if self.weight is None:
            return embedded * self.scale
        if position is None:
            positions = torch.arange(embedded.size(1), device=embedded.device) if packed is None else packed
            table = nn.functional.embedding(positions.clamp(max=self.last), self.weight.to(embedded.dtype))
        else:
            table = self.weight[min(position, self.last)]
        return torch.add(table, embedded, alpha=self.scale)


def sinusoids(count: int, size: int) -> Tensor:
    """All sines, then all cosines."""
    angles = torch.arange(count)[:, None] / 10000 ** (2 * torch.arange(size // 2) / size)
    return torch.cat((angles.sin(), angles.cos()), 1)
