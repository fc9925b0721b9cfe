"""What Python callers hand to a run, and what they get back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from sockeye_like.core.protocols import Metric

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class CheckpointEvent:
    """A checkpoint whose files are safely on disk."""

    #: The float32 model with this checkpoint's weights, in evaluation mode. Read it; do not change it.
    model: nn.Module
    checkpoint: int
    update: int
    metrics: Mapping[str, float]
    params_path: Path
    #: Call it to end the run, normally, after this checkpoint.
    stop: Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class UpdateEvent:
    """A line of the training log: every --log-interval updates, and before each checkpoint."""

    update: int
    #: The epoch in progress, counting from 1
    epoch: int
    #: Means over the updates since the last such event
    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class TrainState:
    """Where a run stands when `train` returns. It is the same on every worker."""

    updates: int
    checkpoint: int
    best_checkpoint: int
    #: The best value of the optimized metric, or None if no checkpoint has one.
    best_metric: float | None
    #: Whether patience ended the run.
    converged: bool
    #: With --average-best, the average's value of that metric if it is better and so has become ``params.best``.
    average_metric: float | None = None
    #: The updates that this call has made. `updates` counts those of earlier calls too.
    new_updates: int = field(default=0, compare=False)

    @property
    def trained(self) -> bool:
        """False after a dry run, and for a run that was finished before this call."""
        return self.new_updates > 0


@dataclass(frozen=True)
class Hooks:
    metrics_logger: Callable[[dict[str, float], int], object] | None = None
    checkpoint_callback: Callable[[int], object] | None = None
    metrics: Sequence[Metric] = ()
    callbacks: Sequence[Callable[[CheckpointEvent], object]] = ()
    update_callbacks: Sequence[Callable[[UpdateEvent], object]] = ()
