"""The position-wise feed-forward layer, optionally gated."""

from collections.abc import Callable

from torch import Tensor, nn

from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.products import linear

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": nn.functional.relu,
    "swish1": nn.functional.silu,
    "gelu": nn.functional.gelu,
}


class FeedForward(nn.Module):
    def __init__(self, size: int, inner_size: int, activation: str, gated: bool, dropout: float) -> None:
        super().__init__()
        self.expand = nn.Linear(size, inner_size)
        self.gate = nn.Linear(size, inner_size) if gated else None
        self.contract = nn.Linear(inner_size, size)
        self.activation = _ACTIVATIONS[activation]
        self.dropout = Dropout(dropout)

    def forward(self, states: Tensor) -> Tensor:
        inner = self.activation(linear(self.expand, states))
        if self.gate is not None:
            inner = inner * linear(self.gate, states)
        return linear(self.contract, self.dropout(inner))
