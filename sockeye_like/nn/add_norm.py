"""The "add and norm" steps around a sublayer, as letters: n is a norm, d dropout, r the residual connection."""

import re

import torch
from torch import Tensor, nn

from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.norms import NORMS

NORM_EPSILON = 1e-6


class AddNorm(nn.Module):
    def __init__(self, steps: str, size: int, dropout: float, clamp: bool, norm: str = "layer") -> None:
        """With `clamp`, the input and the result of each step are clipped to the finite range of their type."""
        super().__init__()
        letters = "c".join(["", *steps, ""]) if clamp else steps
        # Dropout and the residual connection after it are one operation, unless a clamp (c) comes between them.
        self._steps, self._steps_without_dropout = re.findall("dr|.", letters), letters.replace("d", "")
        self.norm = NORMS[norm](size, NORM_EPSILON) if "n" in steps else None
        self.dropout = Dropout(dropout)

    def forward(self, states: Tensor, residual: Tensor | None = None) -> Tensor:
        for step in self._steps if self.training else self._steps_without_dropout:
            if step == "n" and self.norm is not None:
                states = self.norm(states)
            elif step == "r" and residual is not None:
                states = torch.add(residual, states)
            elif step == "dr":
                states = self.dropout(states, residual)
            elif step == "d":
                states = self.dropout(states)
            elif step == "c":
                limits = torch.finfo(states.dtype)
                states = states.clamp(limits.min, limits.max)
        return states
