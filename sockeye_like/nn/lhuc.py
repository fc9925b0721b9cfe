"""Learning hidden unit contributions (Vilar, 2018): a gain from 0 to 2 on each of a layer's outputs."""

import torch
from torch import Tensor, nn


class Lhuc(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        # A gain of 1, so that adapting starts from the model as it was.
        self.weight = nn.Parameter(torch.zeros(size))

    def forward(self, states: Tensor) -> Tensor:
        return states * (2 * self.weight.sigmoid()).to(states.dtype)
