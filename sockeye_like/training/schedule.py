"""The learning rate: a function of the update's number and, on a plateau, of the checkpoints so far."""

import math
from collections.abc import Mapping
from typing import Any

from sockeye_like.config.training import ScheduleOptions


class Schedule:
    def __init__(self, options: ScheduleOptions, length: int | None) -> None:
        self._options = options
        self._type = options.learning_rate_scheduler_type
        #: The update at which the rate reaches 0, if it does. A resume keeps it.
        self.length = length if self._type == "linear-decay" else None
        self._cuts = 0
        self._stalled = 0

    @property
    def rolls_back(self) -> bool:
        return self._can_cut and not self._options.no_reload_on_learning_rate_reduce

    @property
    def _can_cut(self) -> bool:
        return self._type == "plateau-reduce" and self._options.learning_rate_reduce_factor < 1

    def rate(self, update: int) -> float:
        """`update` counts from 1."""
        warmup = self._options.learning_rate_warmup
        rate = self._options.initial_learning_rate * (min(1.0, update / warmup) if warmup else 1.0)
        if self._type == "inv-sqrt-decay":
            return rate / math.sqrt(max(update, warmup))
        if self.length:
            return rate * max(0.0, 1 - update / self.length)
        return rate * self._options.learning_rate_reduce_factor**self._cuts

    def observe(self, improved: bool, update: int) -> bool:
        """Take note of a checkpoint. Returns whether the rate was cut."""
        self._stalled = 0 if improved else self._stalled + 1
        options = self._options
        on_plateau = not improved and self._stalled >= options.learning_rate_reduce_num_not_improved
        if not (self._can_cut and on_plateau and update >= options.learning_rate_warmup):
            return False
        self._cuts, self._stalled = self._cuts + 1, 0
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"length": self.length, "cuts": self._cuts, "stalled": self._stalled}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.length, self._cuts, self._stalled = state["length"], state["cuts"], state["stalled"]
