"""A language model's say in another model's search."""

from collections.abc import Sequence

from torch import Tensor

from sockeye_like.search.beam import Stepper


class Fusion:
    """Shallow fusion: its weighted log-probabilities are added at each step."""

    def __init__(self, main: Stepper, language_model: Stepper, weight: float) -> None:
        self._main, self._language_model, self._weight = main, language_model, weight

    def step(self, tokens: Tensor) -> Tensor:
        return self._main.step(tokens).add(self._language_model.step(tokens), alpha=self._weight)

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        self._main.select(rows, widths)
        self._language_model.select(rows, widths)
