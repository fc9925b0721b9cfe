"""The trainer for a user's own model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sockeye_like.config.metric_checks import metric_faults
from sockeye_like.config.own import BUILT_IN_SETTINGS, OPTIMIZER_SETTINGS, OwnConfig
from sockeye_like.config.reading import config_from
from sockeye_like.errors import UserError
from sockeye_like.hooks import CheckpointEvent, Hooks, TrainState
from sockeye_like.protocols import OwnOptimizer, Task

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler
    from torch.utils.data import DataLoader, Dataset


class Trainer:
    """Trains `task.model` with the loop of the train command.

    The data are datasets or DataLoaders; `batch_size` is for datasets. Further keyword arguments are the trainer's
    flags, such as ``max_num_epochs=10`` or ``amp=True``.
    """

    def __init__(
        self,
        task: Task,
        training_data: Dataset[Any] | DataLoader[Any],
        validation_data: Dataset[Any] | DataLoader[Any],
        *,
        output: str | os.PathLike[str],
        batch_size: int | None = None,
        optimizer: Optimizer | None = None,
        scheduler: LRScheduler | None = None,
        scheduler_interval: str = "update",
        callbacks: Sequence[Callable[[CheckpointEvent], object]] = (),
        **settings: Any,
    ) -> None:
        from sockeye_like.tasks.own.data import as_loaders

        if isinstance(optimizer, str):
            settings["optimizer"], optimizer = optimizer, None
        if faults := list(_faults(optimizer, scheduler, scheduler_interval, settings)):
            raise UserError(" ".join(faults))
        self._task = task
        self._loaders = as_loaders(training_data, validation_data, batch_size)
        self._own = OwnOptimizer(optimizer, scheduler, scheduler_interval == "epoch") if optimizer else None
        usual = {"output": output, "checkpoint_each_epoch": "checkpoint_interval" not in settings}
        self._config = config_from(OwnConfig, usual | settings)
        if faults := list(metric_faults(self._config, ())):
            raise UserError(" ".join(faults))
        self._hooks = Hooks(callbacks=callbacks)
        self._output = Path(self._config.output)

    def fit(self) -> TrainState:
        """Train, or go on with the run in the output folder. The model ends with the best weights, in eval mode."""
        from sockeye_like.tasks.own.job import OwnSource
        from sockeye_like.training.run import run
        from sockeye_like.weight_files import BEST_NAME, load_weights

        config = self._config
        state = run(config, OwnSource(self._task, *self._loaders, self._own, config), self._hooks)
        if not config.dry_run:
            self._task.model.eval().load_state_dict(load_weights(self._output / BEST_NAME))
        return state

    @property
    def history(self) -> list[dict[str, float]]:
        """The metrics of each checkpoint so far, over all launches."""
        from sockeye_like.training.metrics_files import read_metrics

        return read_metrics(self._output) if (self._output / "metrics").exists() else []


def _faults(
    optimizer: Optimizer | None, scheduler: LRScheduler | None, interval: str, settings: dict[str, Any]
) -> Iterator[str]:
    if scheduler and scheduler.optimizer is not optimizer:
        yield "A scheduler needs the optimizer that it was made for."
    if interval not in ("update", "epoch"):
        yield f'scheduler_interval is "update" or "epoch", not {interval!r}.'
    if optimizer and (names := [name for name in OPTIMIZER_SETTINGS if name in settings]):
        yield f"{', '.join(names)}: with an optimizer of your own, set this on it or on its scheduler."
    if names := [name for name in BUILT_IN_SETTINGS if name in settings]:
        yield f"{', '.join(names)}: only for the built-in tasks."
