"""`Callback`, the events that it gets, and the `TrainState` that a run returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sockeye_like.core.errors import UserError

if TYPE_CHECKING:
    from torch import nn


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


@dataclass(frozen=True, kw_only=True)
class Event:
    #: Every setting as the run has resolved it, under the names of ``args.yaml``
    settings: Mapping[str, Any] = field(repr=False)
    #: The updates so far, over all launches
    update: int
    #: The epoch of the last update, counting from 1. It is 0 before the first.
    epoch: int


@dataclass(frozen=True, kw_only=True)
class StartEvent(Event):
    """The data is read and the model is built or resumed."""

    #: The weights of the best checkpoint of earlier launches, if there is one
    params_path: Path | None


@dataclass(frozen=True, kw_only=True)
class UpdateEvent(Event):
    """A line of the training log: every --log-interval updates, and before each checkpoint."""

    #: Means over the updates since the last such event
    metrics: Mapping[str, float]
    #: Call it to end the run, normally, with a checkpoint at this update.
    stop: Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class CheckpointEvent(Event):
    """A checkpoint whose files are safely on disk."""

    #: The float32 model with this checkpoint's weights, in evaluation mode. Read it; do not change it.
    model: nn.Module = field(repr=False)
    checkpoint: int
    metrics: Mapping[str, float]
    params_path: Path
    #: Whether ``params.best`` now stands for this checkpoint
    is_best: bool
    #: Call it to end the run, normally, after this checkpoint.
    stop: Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class EndEvent(Event):
    """The run has ended normally."""

    state: TrainState
    #: The final model, which ``params.best`` stands for: the best checkpoint or, if that is better, the average
    params_path: Path
    #: The scores of that model
    metrics: Mapping[str, float]


class Callback:
    """Override any of the methods. They run on the primary worker, and an exception ends the run, saved."""

    def on_start(self, event: StartEvent) -> None: ...

    def on_update(self, event: UpdateEvent) -> None: ...

    def on_checkpoint(self, event: CheckpointEvent) -> None: ...

    def on_end(self, event: EndEvent) -> None: ...


#: What ``callbacks=`` takes. A plain function is called for each checkpoint.
AnyCallback = Callback | Callable[[CheckpointEvent], object]
_METHODS = {StartEvent: "on_start", UpdateEvent: "on_update", CheckpointEvent: "on_checkpoint", EndEvent: "on_end"}


@dataclass(frozen=True)
class Hooks:
    """All callbacks of a run, whatever form they were given in."""

    handlers: Mapping[type[Event], Sequence[Callable[[Any], object]]]
    #: Sockeye's ``custom_metrics_logger``, whose errors do not end a run
    metrics_logger: Callable[[dict[str, float], int], object] | None = None

    @classmethod
    def of(
        cls,
        callbacks: Iterable[AnyCallback] = (),
        update_callbacks: Iterable[Callable[[UpdateEvent], object]] = (),
        checkpoint_callback: Callable[[int], object] | None = None,
        metrics_logger: Callable[[dict[str, float], int], object] | None = None,
    ) -> Hooks:
        if not (isinstance(callbacks, Iterable) and isinstance(update_callbacks, Iterable)):
            raise UserError("Give callbacks as a list, as in callbacks=[MyCallback()].")
        handlers: dict[type[Event], list[Callable[[Any], object]]] = {kind: [] for kind in _METHODS}
        handlers[UpdateEvent] += update_callbacks
        if checkpoint_callback is not None:
            handlers[CheckpointEvent].append(lambda event: checkpoint_callback(event.checkpoint))
        for callback in callbacks:
            for kind, handler in _handlers_of(callback).items():
                handlers[kind].append(handler)
        return cls(handlers, metrics_logger)


def _handlers_of(callback: AnyCallback) -> dict[type[Event], Callable[[Any], object]]:
    """Only overridden methods count, since a run waits for a checkpoint's files only if someone will look at them."""
    if not isinstance(callback, Callback):
        if isinstance(callback, type) or not callable(callback):
            raise UserError(f"callbacks takes functions, and instances of a subclass of Callback, not {callback!r}.")
        return {CheckpointEvent: callback}
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in _METHODS.values() and callable(getattr(type(callback), name)):
            raise UserError(
                f"{type(callback).__name__}.{name} would never be called. The events are "
                f"{', '.join(_METHODS.values())}."
            )
    methods = {kind: getattr(callback, name) for kind, name in _METHODS.items()}
    return {
        kind: method
        for kind, method in methods.items()
        if getattr(method, "__func__", None) is not getattr(Callback, _METHODS[kind])
    }
