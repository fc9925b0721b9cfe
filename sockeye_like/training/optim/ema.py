"""An exponential moving average of the weights, which is validated and saved in their place."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn


class MovingAverage:
    def __init__(self, weights: Sequence[Tensor], decay: float) -> None:
        self._weights = list(weights)
        self._decay = decay
        self._means = [weight.detach().clone() for weight in self._weights]

    def restart(self) -> None:
        """Starts the average again from the weights as they are now."""
        for mean, weight in zip(self._means, self._weights, strict=True):
            mean.copy_(weight.detach())

    def update(self, update: int) -> None:
        # The decay starts low, so that the random first weights are soon forgotten.
        get_ema_multi_avg_fn(min(self._decay, update / (update + 9)))(self._means, self._weights, None)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """While it lasts the weights hold the average."""
        trained = [weight.detach().clone() for weight in self._weights]
        self._fill(self._means)
        try:
            yield
        finally:
            self._fill(trained)

    @torch.no_grad()
    def _fill(self, values: Sequence[Tensor]) -> None:
        for weight, value in zip(self._weights, values, strict=True):
            weight.copy_(value)
