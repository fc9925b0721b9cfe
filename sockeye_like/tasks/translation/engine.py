"""What a translator needs of whatever computes the model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from sockeye_like.search.beam import Goal, Search

#: The ids of a line's words, then those of each of its factors, without start or end symbols
Line = Sequence[Sequence[int]]


class Found(NamedTuple):
    line: Line
    #: Of the words with their end symbol, then of each factor
    log_probabilities: Sequence[float]


class Engine(Protocol):
    """Each call is one batch. Several threads may call at once."""

    def search(
        self, sources: Sequence[Line], goals: Sequence[Goal], search: Search, at_each_step: Callable[[], None]
    ) -> list[list[Found]]: ...

    def log_probabilities(self, sources: Sequence[Line], targets: Sequence[Line]) -> list[list[float]]:
        """Of each target, as `Found` has them. Where the model has tags, a target begins with one."""
