"""Several models as one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sockeye_like.search.beam import Stepper


def combine(log_probabilities: Sequence[Tensor], mode: str) -> Tensor:
    """linear averages probabilities; log_linear averages their logarithms and normalises again."""
    if len(log_probabilities) == 1:
        return log_probabilities[0]
    stacked = torch.stack(list(log_probabilities))
    return stacked.logsumexp(0) - math.log(len(stacked)) if mode == "linear" else stacked.mean(0).log_softmax(-1)


class Ensemble:
    def __init__(self, members: Sequence[Stepper], mode: str) -> None:
        self._members = members
        self._mode = mode

    def step(self, tokens: Tensor) -> Tensor:
        return combine([member.step(tokens) for member in self._members], self._mode)

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        for member in self._members:
            member.select(rows, widths)
