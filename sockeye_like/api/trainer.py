"""The trainer for a user's custom model."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from sockeye_like.config.reading import settings_from
from sockeye_like.core.callbacks import AnyCallback, Hooks, TrainState, UpdateEvent
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import CustomOptimizer, Metric, Task
from sockeye_like.tasks.custom.options import BUILT_IN_SETTINGS, OPTIMIZER_SETTINGS, CustomSettings
from sockeye_like.tasks.table import model_files
from sockeye_like.training.options import UpdateOptions

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler
    from torch.utils.data import DataLoader, Dataset


class Trainer:
    """Trains `task.model` with the loop of the train command.

    The data are datasets or DataLoaders; `batch_size` is one worker's, for a dataset. Further keyword arguments are the
    trainer's flags, such as ``global_batch_size=256``, ``max_num_epochs=10`` or ``amp=True``.
    """

    def __init__(
        self,
        task: Task,
        training_data: Dataset[Any] | DataLoader[Any],
        validation_data: Dataset[Any] | DataLoader[Any] | None = None,
        *,
        output: str | os.PathLike[str],
        batch_size: int | None = None,
        optimizer: Optimizer | None = None,
        scheduler: LRScheduler | None = None,
        scheduler_interval: str = "update",
        metrics: Sequence[Metric] = (),
        callbacks: Sequence[AnyCallback] = (),
        update_callbacks: Sequence[Callable[[UpdateEvent], object]] = (),
        **settings: Any,
    ) -> None:
        from torch.utils.data import DataLoader

        from sockeye_like.tasks.custom.data import as_loaders

        if isinstance(optimizer, str):
            settings["optimizer"], optimizer = optimizer, None
        if errors := list(_errors(optimizer, scheduler, scheduler_interval, settings)):
            raise UserError(" ".join(errors))
        self._task = task
        updates = settings_from(UpdateOptions, {"global_batch_size": settings.get("global_batch_size")})
        global_size = updates.global_batch_size
        self._loaders = as_loaders(training_data, validation_data, batch_size, global_size)
        # A DataLoader's size is 1 where none was given.
        has_own_size = global_size and isinstance(training_data, DataLoader) and training_data.batch_size != 1
        self._largest_pass = cast(DataLoader[Any], training_data).batch_size if has_own_size else None
        self._custom = CustomOptimizer(optimizer, scheduler, scheduler_interval == "epoch") if optimizer else None
        self._hooks, self._metrics = Hooks.of(callbacks, update_callbacks), metrics
        # A stream may never end.
        has_epochs = self._has_length or settings.get("max_num_epochs")
        usual = {"output": output, "checkpoint_each_epoch": bool(has_epochs and "checkpoint_interval" not in settings)}
        self._settings = settings_from(CustomSettings, usual | settings)
        if errors := list(self._errors_beside_the_data()):
            raise UserError(" ".join(errors))
        self._output = Path(self._settings.output)

    def fit(self) -> TrainState:
        """Train, or resume the run in the output folder. The model ends with the best weights, in eval mode."""
        from sockeye_like.storage.model_dir import BEST_NAME
        from sockeye_like.storage.weights import load_weights
        from sockeye_like.tasks.custom.job import CustomDataModule
        from sockeye_like.training.run import run

        settings = self._settings
        data = CustomDataModule(self._task, *self._loaders, self._custom, self._metrics, settings, self._largest_pass)
        with self._left_as_it_is() if settings.dry_run else contextlib.nullcontext():
            state = run(settings, data, self._hooks, self._metrics, model_files())
        if not settings.dry_run:
            self._task.model.eval().load_state_dict(load_weights(self._output / BEST_NAME))
        return state

    @property
    def history(self) -> list[dict[str, float]]:
        """The metrics of each checkpoint so far, over all launches."""
        from sockeye_like.training.checkpoint.history import read_metrics

        return read_metrics(self._output) if (self._output / "metrics").exists() else []

    @contextlib.contextmanager
    def _left_as_it_is(self) -> Iterator[None]:
        """A dry run's update must not be where a real run then starts."""
        model = self._task.model
        parts: list[Any] = [self._custom.optimizer, self._custom.scheduler] if self._custom else []
        parts += [] if any(parameter.is_meta for parameter in model.parameters()) else [model]
        states = [(part, copy.deepcopy(part.state_dict())) for part in parts if part is not None]
        yield
        for part, state in states:
            part.load_state_dict(state)

    @property
    def _has_length(self) -> bool:
        return hasattr(self._loaders[0].dataset, "__len__")

    def _errors_beside_the_data(self) -> Iterator[str]:
        from torch.optim.lr_scheduler import ReduceLROnPlateau

        metrics = self._metrics
        if not all(isinstance(metric, Metric) for metric in metrics):
            yield "metrics takes a list of Metric(name, function)."
            return
        yield from self._settings.metric_errors(metrics)
        if metrics and not hasattr(self._task, "predictions"):
            yield "For metrics, the task needs a method predictions(outputs, batch) that returns what they compare."
        if not self._has_length:
            yield from self._settings.errors_without_length()
        if self._loaders[1] is None:
            yield from self._settings.errors_without_validation()
            if metrics:
                yield "Validation data is needed for metrics."
            if self._custom and isinstance(self._custom.scheduler, ReduceLROnPlateau):
                yield "Validation data is needed for ReduceLROnPlateau."


def _errors(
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
