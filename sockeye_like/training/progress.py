"""How far a run has come, and its losses summed over batches, workers and updates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

import torch

from sockeye_like.core.protocols import Loss


@dataclass(frozen=True)
class Tally:
    """Sums of losses. Each optional sum of `Loss` comes with its own count, which is 0 if the task omits it."""

    total: float = 0.0
    count: float = 0.0
    nll: float = 0.0
    nll_count: float = 0.0
    correct: float = 0.0
    correct_count: float = 0.0

    @classmethod
    def of(cls, losses: Sequence[Loss]) -> "Tally":
        numbers: list[float] = []
        for name in ("total", "nll", "correct"):
            given = [loss for loss in losses if getattr(loss, name) is not None]
            sums = [getattr(loss, name).detach() for loss in given]
            numbers += [math.fsum(torch.stack(sums).tolist()) if sums else 0.0, sum(loss.count for loss in given)]
        return cls(*numbers)

    @property
    def numbers(self) -> list[float]:
        return list(astuple(self))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(one + two for one, two in zip(self.numbers, other.numbers, strict=True)))

    @property
    def loss(self) -> float:
        return self.total / self.count if self.count else math.nan

    def means(self, with_loss: bool = False) -> dict[str, float]:
        means = {"loss": self.loss} if with_loss and self.count else {}
        if self.nll_count:
            mean = self.nll / self.nll_count
            means["perplexity"] = math.inf if mean > 700 else math.exp(mean)
        if self.correct_count:
            means["accuracy"] = 100 * self.correct / self.correct_count
        return means


@dataclass
class Progress:
    #: Skipped ones included
    updates: int = 0
    #: The number of the next batch, which seeds its dropout
    batches: int = 0
    samples: int = 0
    #: Over all launches, as of the last checkpoint or save
    seconds: float = 0.0
    skipped_in_a_row: int = 0
    since_checkpoint: Tally = field(default_factory=Tally)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, since_checkpoint=Tally(**state["since_checkpoint"]))
