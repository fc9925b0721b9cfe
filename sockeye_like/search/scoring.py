"""From a hypothesis's log-probability and length to the cost that ranks it. Lengths count the end symbol."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Penalties:
    alpha: float = 1.0
    beta: float = 0.0
    brevity_weight: float = 0.0
    #: Of the expected output to the input, for the brevity penalty
    length_ratio: float = 1.0

    def cost(self, log_probability: float, length: int, input_length: int) -> float:
        """It never rises with the length, which lets a search tell when no longer hypothesis can win."""
        normalizer: float = ((self.beta + length) / (self.beta + 1)) ** self.alpha
        shortness = max(0.0, self.length_ratio * input_length / length - 1)
        return -log_probability / normalizer + self.brevity_weight * shortness


@dataclass(frozen=True)
class Hypothesis:
    #: Without the end symbol
    tokens: list[int]
    #: The end symbol's included
    log_probability: float
