"""What a translator needs of a model, and of whatever computes it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from sockeye_like.inference.text.shortlists import Lexicon
from sockeye_like.search.beam import Search, SearchRequest

#: The ids of a line's words, then those of each of its factors, without start or end symbols
Line = Sequence[Sequence[int]]


class EngineHypothesis(NamedTuple):
    line: Line
    #: That of the words with their end symbol, then that of each factor
    log_probabilities: Sequence[float]


class Engine(Protocol):
    """Each call is one batch. Several threads may call at once."""

    #: Whether a search takes requests with constraints. In one call, all have them or none.
    can_constrain: bool
    #: Whether a search can use the model's vocabulary selection
    can_select: bool
    #: The lexicons by name. All requests of one call name the same.
    lexicons: Mapping[str, Lexicon]
    device: torch.device
    #: The size of the weights, by which a search's memory is estimated. int8 counts as float32, which its caches are.
    weight_bytes: int

    def searches_at_once(self, batches: int, hypotheses: int) -> int:
        """How many of so many batches are best searched in parallel. `hypotheses` counts those of one batch."""

    def search(
        self,
        sources: Sequence[Line],
        requests: Sequence[SearchRequest],
        search: Search,
        at_each_step: Callable[[], None],
    ) -> list[list[EngineHypothesis]]: ...

    def length_ratios(self, sources: Sequence[Line]) -> list[float]:
        """The ratios that the model's length predictor gives. A model without one raises UserError."""

    def log_probabilities(self, sources: Sequence[Line], targets: Sequence[Line]) -> list[list[float]]:
        """Each target's log-probabilities, as in `EngineHypothesis`. A tagged model's target begins with its tag."""

    def token_log_probabilities(self, sources: Sequence[Line], targets: Sequence[Line]) -> list[list[float]]:
        """The log-probability of each word of each target, and of its end symbol."""

    def peak_log_probabilities(
        self, sources: Sequence[Line], targets: Sequence[Line], tokens: Sequence[int]
    ) -> list[list[float]]:
        """For each target, the highest log-probability that each of `tokens` reaches at any of its positions."""
