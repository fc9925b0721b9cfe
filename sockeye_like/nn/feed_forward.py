"""The position-wise feed-forward layer, optionally gated, and the gains that may follow it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sockeye_like.nn.dropout import Dropout

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "swish1": nn.functional.silu,
    "gelu": nn.functional.gelu,
}


def _relu(states: Tensor) -> Tensor:
    if states.is_cpu and torch.compiler.is_dynamo_compiling():
        # For torch's ReLU, the generated code saves a mask of bytes, and is very slow at writing and reading it.
        return states * states.detach().sign().clamp(min=0)
    return torch.relu(states)


class FeedForward(nn.Module):
    def __init__(self, size: int, inner_size: int, activation: str, gated: bool, dropout: float) -> None:
        super().__init__()
        self.expand = nn.Linear(size, inner_size)
        self.gate = nn.Linear(size, inner_size) if gated else None
        self.contract = nn.Linear(inner_size, size)
        self.activation = _ACTIVATIONS[activation]
        self.dropout = Dropout(dropout)

    def forward(self, states: Tensor) -> Tensor:
        inner = self.expand(states)
        if self.activation is torch.relu and self.gate is None:
            # Dropout commutes with ReLU. In this order the backward pass needs one of these wide tensors, not two.
            inner = _relu(self.dropout(inner) if self.training else inner)
        else:
            inner = self.activation(inner) if self.gate is None else self.activation(inner) * self.gate(states)
            inner = self.dropout(inner) if self.training else inner
        output: Tensor = self.contract(inner)
        return output


class Lhuc(nn.Module):
    """Learning hidden unit contributions (Vilar, 2018): a gain from 0 to 2 on each of a layer's outputs."""

    def __init__(self, size: int) -> None:
        super().__init__()
        # Zeros are a gain of 1, so that adapting starts from the model as it was.
        self.weight = nn.Parameter(torch.zeros(size))

    def forward(self, states: Tensor) -> Tensor:
        return states * (2 * self.weight.sigmoid()).to(states.dtype)
