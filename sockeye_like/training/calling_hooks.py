"""Calling the user's hooks. One that raises is reported, and the run goes on."""

import logging
from collections.abc import Callable
from pathlib import Path

from torch import nn

from sockeye_like.core.callbacks import CheckpointEvent, Hooks
from sockeye_like.runtime.weight_files import params_name
from sockeye_like.training.checkpoint.history import Row

logger = logging.getLogger(__name__)


def call_hooks(hooks: Hooks, model: nn.Module, checkpoint: int, row: Row, folder: Path) -> bool:
    """Returns whether a callback asked to stop."""
    metrics = {key: value for key, value in row.items() if value is not None}
    requests: list[bool] = []
    event = CheckpointEvent(
        model=model,
        checkpoint=checkpoint,
        update=row["updates"],
        metrics=dict(metrics),
        params_path=folder / params_name(checkpoint),
        stop=lambda: requests.append(True),
    )
    _call(hooks.metrics_logger, metrics, checkpoint)
    _call(hooks.checkpoint_callback, checkpoint)
    for callback in hooks.callbacks:
        _call(callback, event)
    return bool(requests)


def _call(hook: Callable[..., object] | None, *arguments: object) -> None:
    try:
        if hook is not None:
            hook(*arguments)
    except Exception:
        logger.exception("The hook %s failed. Training goes on.", getattr(hook, "__name__", type(hook).__name__))
