"""Weights & Biases. Its own environment variables choose the project, and whether it is offline."""

import os
from collections.abc import Mapping
from typing import Any

import wandb

from sockeye_like.training.reporting.trackers.tracker import RemoteRun, Status

_EXIT_CODES = {"finished": 0, "interrupted": 255, "failed": 1}


class WandbTracker:
    def __init__(self, run: RemoteRun) -> None:
        # It names the service of a script that uses the library itself, and that may end first.
        os.environ.pop("WANDB_SERVICE", None)
        # The program, console and code that the library would record are this process's, not the run's.
        settings = wandb.Settings(console="off", x_disable_meta=True, disable_code=True, init_timeout=20)
        name = os.environ.get("WANDB_NAME", run.name)
        self._run = wandb.init(id=run.id, name=name, resume="allow", reinit="finish_previous", settings=settings)
        self.id: str = self._run.id
        self.place = self._run.url or f"the offline run {os.path.dirname(self._run.dir)}"

    def start(self, settings: Mapping[str, Any], update: int) -> None:
        self._run.config.update(dict(settings), allow_val_change=True)
        # The library's own step drops whatever is not later than the last, as after a kill.
        self._run.define_metric("*", step_metric="update")

    def log(self, scalars: Mapping[str, float], update: int, time: float) -> None:
        self._run.log({**scalars, "update": update, "_timestamp": time})

    def end(self, status: Status) -> None:
        self._run.finish(_EXIT_CODES[status])
