"""Calling the user's callbacks on rank zero, and telling every worker what came of it."""

import logging
import math
from types import MappingProxyType
from typing import Any

from sockeye_like.config.options import plain_values
from sockeye_like.core.callbacks import CheckpointEvent, Event, Hooks, UpdateEvent
from sockeye_like.core.errors import RunFailed, mark_as_callbacks, pickled_error, unpickled_error
from sockeye_like.process.logs import FILE_ONLY
from sockeye_like.training.checkpoint.history import Row
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.run_state import RunState

logger = logging.getLogger(__name__)


class CallbackFailed(Exception):
    """Every worker raises it at the same point, so they stay in step and can save and part in good order."""

    def __init__(self, error: BaseException) -> None:
        #: On rank zero the callback's own exception, and elsewhere a copy
        self.error = mark_as_callbacks(error)


class Callbacks:
    """Every worker calls each method. Only rank zero's hooks count."""

    def __init__(self, hooks: Hooks, run: RunState, settings: TrainerSettings, workers: Workers) -> None:
        self._hooks, self._run, self._settings, self._workers = hooks, run, settings, workers
        wanted = [kind for kind, handlers in hooks.handlers.items() if handlers]
        self._wanted = workers.broadcast(wanted + [CheckpointEvent] * (hooks.metrics_logger is not None))
        self.asked_to_stop = False

    def wants(self, kind: type[Event]) -> bool:
        return kind in self._wanted

    def send(self, kind: type[Event], **fields: Any) -> None:
        if not self.wants(kind):
            return
        errors: list[BaseException] = []

        def call() -> tuple[bool, bytes | None]:
            try:
                self._call(kind, fields)
            except (Exception, SystemExit) as error:
                logger.error("A callback has raised an exception.", exc_info=error, extra=FILE_ONLY)
                errors.append(error)
                substitute = RunFailed(f"A callback on worker 0 has raised {type(error).__name__}: {error}")
                return False, pickled_error(error) or pickled_error(substitute)
            return self.asked_to_stop, None

        self.asked_to_stop, copy = self._workers.broadcast_from_rank_zero(call)
        if copy:
            raise CallbackFailed(errors[0] if errors else unpickled_error(copy))

    def log_metrics(self, row: Row, checkpoint: int) -> None:
        """As in Sockeye, a failure of this hook is only logged."""
        if self._workers.is_rank_zero and self._hooks.metrics_logger is not None:
            try:
                self._hooks.metrics_logger({key: row[key] for key in row if row[key] is not None}, checkpoint)
            except Exception:
                logger.exception("custom_metrics_logger has failed. Training continues.")

    def _call(self, kind: type[Event], fields: dict[str, Any]) -> None:
        epoch = math.ceil(self._run.batch_loader.epochs_done)
        if kind is CheckpointEvent:
            # The metrics file counts complete epochs, as Sockeye's does.
            fields["metrics"] = fields["metrics"] | {"epoch": epoch}
        if kind in (UpdateEvent, CheckpointEvent):
            fields["stop"] = self._stop
        settings = MappingProxyType(plain_values(self._settings))
        event = kind(settings=settings, update=self._run.progress.updates, epoch=epoch, **fields)
        for handler in self._hooks.handlers[kind]:
            handler(event)

    def _stop(self) -> None:
        self.asked_to_stop = True
