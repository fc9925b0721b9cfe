"""The steps before or after a sublayer, spelt as letters: n normalises, d drops out, r adds the sublayer's input."""

import re

import torch
from torch import Tensor, nn

from sockeye_like.nn.dropout import Dropout

LAYER_NORM_EPSILON = 1e-6


class Process(nn.Module):
    def __init__(self, steps: str, size: int, dropout: float, clamp: bool) -> None:
        super().__init__()
        self.steps = steps
        self._passes = re.findall("." if clamp else "dr|.", steps)
        self.clamp = clamp
        self.norm = nn.LayerNorm(size, eps=LAYER_NORM_EPSILON) if "n" in steps else None
        self.dropout = Dropout(dropout)

    def forward(self, states: Tensor, residual: Tensor | None = None) -> Tensor:
        states = self._finite(states)
        for step in self._passes:
            if step in ("d", "dr"):
                states = self.dropout(states) if step == "d" else self.dropout(states, residual)
            elif step == "n" and self.norm is not None:
                states = self.norm(states)
            elif step == "r" and residual is not None:
                states = residual + states
            states = self._finite(states)
        return states

    def _finite(self, states: Tensor) -> Tensor:
        if not self.clamp:
            return states
        limits = torch.finfo(states.dtype)
        return states.clamp(limits.min, limits.max)
