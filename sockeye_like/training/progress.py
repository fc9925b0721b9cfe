"""How far a run has come, and its losses summed over batches, workers and updates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from sockeye_like.core.protocols import Loss
from sockeye_like.training.distributed.workers import Workers


@dataclass(frozen=True)
class Meter:
    """Sums of losses. Each optional sum of `Loss` comes with its own count, which is 0 if the task omits it."""

    total: float = 0.0
    count: float = 0.0
    nll: float = 0.0
    nll_count: float = 0.0
    correct: float = 0.0
    correct_count: float = 0.0
    #: The named parts of the losses. A batch that omits a part adds nothing to it.
    parts: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, losses: Sequence[Loss]) -> "Meter":
        numbers: list[float] = []
        for name in ("total", "nll", "correct"):
            given = [loss for loss in losses if getattr(loss, name) is not None]
            sums = [getattr(loss, name).detach() for loss in given]
            numbers += [math.fsum(torch.stack(sums).tolist()) if sums else 0.0, sum(loss.count for loss in given)]
        named = [pair for loss in losses for pair in (loss.parts or {}).items()]
        values = torch.stack([value.detach() for _, value in named]).tolist() if named else []
        return cls._from(numbers, [{name: value} for (name, _), value in zip(named, values, strict=True)])

    @classmethod
    def _from(cls, numbers: Sequence[Any], parts: Sequence[Mapping[str, float]]) -> "Meter":
        names = dict.fromkeys(name for some in parts for name in some)
        sums: list[Any] = [*numbers, {name: sum(some.get(name, 0.0) for some in parts) for name in names}]
        return cls(*sums)

    @property
    def numbers(self) -> list[float]:
        return [self.total, self.count, self.nll, self.nll_count, self.correct, self.correct_count]

    def summed_over(self, workers: Workers) -> "Meter":
        *numbers, any_parts = workers.gather_numbers([*self.numbers, len(self.parts)]).sum(0).tolist()
        return self._from(numbers, workers.gather(self.parts) if any_parts else [])

    def __add__(self, other: "Meter") -> "Meter":
        numbers = [left + right for left, right in zip(self.numbers, other.numbers, strict=True)]
        return self._from(numbers, [self.parts, other.parts])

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
        return means | self.mean_parts()

    def mean_parts(self) -> dict[str, float]:
        return {name: total / self.count for name, total in self.parts.items()} if self.count else {}


@dataclass
class Progress:
    #: Skipped updates count too.
    updates: int = 0
    #: The number of the next batch, which seeds its dropout
    batches: int = 0
    samples: int = 0
    #: The training time over all launches, as of the last checkpoint or save
    seconds: float = 0.0
    skipped_in_a_row: int = 0
    since_checkpoint: Meter = field(default_factory=Meter)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, since_checkpoint=Meter(**state["since_checkpoint"]))
