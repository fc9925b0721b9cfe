"""From a hypothesis's log-probability and length to the cost that ranks it. Lengths count the end symbol."""

import math
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Penalties:
    alpha: float = 1.0
    beta: float = 0.0
    brevity_weight: float = 0.0
    #: Of the expected output to the input, for the brevity penalty
    length_ratio: float = 1.0

    def cost(self, log_probability: float, length: int, input_length: float) -> float:
        """It never rises with the length, which lets a search tell when no longer hypothesis can win."""
        return -log_probability / self._normalizer(length) + self.brevity(length, input_length)

    def log_probability(self, cost: float, length: int, input_length: float) -> float:
        """The inverse of `cost`."""
        return (self.brevity(length, input_length) - cost) * self._normalizer(length)

    def _normalizer(self, length: int) -> float:
        return math.pow((self.beta + length) / (self.beta + 1), self.alpha)

    def brevity(self, length: int, input_length: float) -> float:
        return self.brevity_weight * max(0.0, self.length_ratio * input_length / length - 1)


class Hypothesis(NamedTuple):
    #: Without the end symbol
    tokens: list[int]
    #: The end symbol's included
    log_probability: float


def log_add(one: float, other: float) -> float:
    """The logarithm of the sum of two probabilities, from theirs."""
    high, low = (one, other) if one > other else (other, one)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))
