"""What a translator needs of whatever computes the model."""

from collections.abc import Callable, Sequence
from typing import Protocol

from sockeye_like.search.beam import Goal, Search
from sockeye_like.search.scoring import Hypothesis

#: Token ids without start or end symbols
Ids = Sequence[int]


class Engine(Protocol):
    """Each call is one batch. Several threads may call at once."""

    def search(
        self, sources: Sequence[Ids], goals: Sequence[Goal], search: Search, at_each_step: Callable[[], None]
    ) -> list[list[Hypothesis]]: ...

    def log_probabilities(self, sources: Sequence[Ids], targets: Sequence[Ids]) -> list[float]:
        """Of each target with its end symbol."""
