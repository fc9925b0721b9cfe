"""The learning rate of an optimiser that the user has built, moved by their scheduler if they have one."""

from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from sockeye_like.core.protocols import OwnOptimizer


class OwnSchedule:
    """It answers the calls of `Schedule`."""

    span = None
    scale = 1.0
    rolls_back = False

    def __init__(self, own: OwnOptimizer) -> None:
        self._own = own

    def rate(self, update: int) -> float:
        return float(self._own.optimizer.param_groups[0]["lr"])

    def is_below_floor(self, update: int) -> bool:
        return False

    def apply(self, optimizer: object, update: int) -> None:
        """The scheduler has set the rates."""

    def follow(self, epoch_has_ended: bool) -> None:
        scheduler = self._own.scheduler
        is_due = epoch_has_ended or not self._own.steps_by_epoch
        if scheduler and is_due and not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()

    def observe(self, improved: bool, update: int, score: float) -> bool:
        before = self.rate(update)
        if isinstance(self._own.scheduler, ReduceLROnPlateau):
            self._own.scheduler.step(score)
        return self.rate(update) < before

    def state_dict(self) -> dict[str, Any]:
        groups = self._own.optimizer.param_groups
        settings = [{name: value for name, value in group.items() if name != "params"} for group in groups]
        return {"groups": settings, "scheduler": self._own.scheduler and self._own.scheduler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._own.scheduler:
            self._own.scheduler.load_state_dict(state["scheduler"])
        for group, settings in zip(self._own.optimizer.param_groups, state["groups"], strict=True):
            group.update(settings)
