"""What the batches of all tasks have in common."""

from dataclasses import dataclass
from typing import Self

import torch


@dataclass(frozen=True)
class TensorBatch:
    """Every field of a subclass is a tensor."""

    def to(self, device: torch.device) -> Self:
        return type(self)(*(tensor.to(device, non_blocking=True) for tensor in vars(self).values()))

    def pin_memory(self) -> Self:
        return type(self)(*(tensor.pin_memory() for tensor in vars(self).values()))
