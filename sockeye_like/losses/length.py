"""The losses of the length task. Like the cross-entropy beside them, they are sums that grow with the target tokens."""

import torch
from torch import Tensor


def length_loss(kind: str, ratios: Tensor, source_lengths: Tensor, target_lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and the squared error of the predicted `ratios`. A row counts once for each of its target tokens."""
    squared_error = (target_lengths * (ratios.float() - target_lengths / source_lengths) ** 2).sum()
    if kind == "ratio":
        return squared_error / 2, squared_error
    # The Poisson deviance, which is 0 for the right length
    expected = (ratios.float() * source_lengths).clamp(min=1e-10)
    return (expected - target_lengths - torch.xlogy(target_lengths, expected / target_lengths)).sum(), squared_error
