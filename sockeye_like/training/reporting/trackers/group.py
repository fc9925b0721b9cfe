"""All trackers of a run, as the loop uses them."""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.reporting.trackers.relay import Relay
from sockeye_like.training.reporting.trackers.tensorboard import TensorBoardTracker
from sockeye_like.training.reporting.trackers.tracker import Status, Tracker

_MOST_SECONDS_AT_THE_END = 60.0


class Trackers:
    """A secondary worker's group is empty."""

    def __init__(self, settings: TrainerSettings, is_rank_zero: bool) -> None:
        self._trackers: list[Tracker] = []
        folder, names = Path(settings.output), dict.fromkeys(settings.checkpoints.tracker)
        if is_rank_zero:
            # The other workers would take a longer wait for a hang.
            patience = min(_MOST_SECONDS_AT_THE_END, settings.worker_timeout / (len(names) + 1))
            self._trackers = [TensorBoardTracker(folder), *(Relay(name, folder, patience) for name in names)]

    def start(self, settings: Mapping[str, Any], update: int) -> None:
        for tracker in self._trackers:
            tracker.start(settings, update)

    def log(self, scalars: Mapping[str, Any], update: int, group: str = "") -> None:
        """Missing scores are left out."""
        prefix = group and f"{group}/"
        numbers = {prefix + name: float(value) for name, value in scalars.items() if value is not None}
        for tracker in self._trackers:
            tracker.log(numbers, update, time.time())

    def end(self, error: BaseException | None) -> None:
        """`error` has ended the run. Each tracker is told, even if a signal cuts the wait for another short."""
        status: Status = "finished" if error is None else "failed" if isinstance(error, Exception) else "interrupted"
        with contextlib.ExitStack() as stack:
            for tracker in reversed(self._trackers):
                stack.callback(tracker.end, status)
