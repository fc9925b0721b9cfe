"""Dropout. On a CPU, torch draws one random number an element, slowly; here 64 raw bits serve four."""

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16


def _keep_mask(like: Tensor, rate: float) -> Tensor:
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((like.numel() + 3) // 4)
    draws = torch.from_numpy(words.view(np.int16))[: like.numel()].view(like.shape)
    mask = torch.ge(draws, dropped - _LEVELS // 2, out=torch.empty(like.shape, dtype=like.dtype))
    return mask.mul_(_LEVELS / (_LEVELS - dropped))


# An operator of its own, because a trace can record neither NumPy nor arithmetic on Python sizes.
_library = torch.library.Library("sockeye_like", "FRAGMENT")
_library.define("keep_mask(Tensor like, float rate) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
_library.impl("keep_mask", _keep_mask, "CPU")


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    @property
    def active(self) -> bool:
        return self.training and self.rate > 0

    def forward(self, states: Tensor) -> Tensor:
        if not self.active:
            return states
        if states.device.type != "cpu" or torch.compiler.is_compiling():
            return nn.functional.dropout(states, self.rate)
        mask: Tensor = torch.ops.sockeye_like.keep_mask(states.detach(), self.rate)
        return states * mask
