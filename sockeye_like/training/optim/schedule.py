"""Learning rate schedules: the built-in ones, and an adapter for a custom optimizer and scheduler."""

import contextlib
import copy
import itertools
import logging
import math
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import BatchLoader, CustomOptimizer
from sockeye_like.training.optim.options import SPANNING_SCHEDULES, ScheduleOptions

logger = logging.getLogger(__name__)

#: The updates and the epochs after which the learning rate reaches 0, whichever comes first
Span = tuple[int | None, int | None]
#: What torch's schedulers set in an optimizer's groups
_SCHEDULED = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "betas", "momentum", "base_momentum", "max_momentum"}
#: A user's scheduler has ended if it stays at 0 for so many steps. A cosine only touches 0, and a warmup starts there.
_STEPS_AT_ZERO = 1000
#: How far a scheduler is stepped ahead before training. A later end still stops the run.
_MOST_STEPS_TRIED = 100_000
#: The share of a run that may lie past its scheduler's end, since scripts round when they count their steps
_ROUNDING = 0.01
_PLACES_TRIED = 200


class Schedule:
    """The learning rate as a function of how far the run has come and, on a plateau, of the checkpoints so far."""

    def __init__(
        self,
        options: ScheduleOptions,
        span: Span,
        epochs_done: Callable[[], float],
        model_width: int = 1,
        batch: int = 0,
    ) -> None:
        """`batch` is the effective batch size."""
        self._options = options
        self._type = options.learning_rate_scheduler_type
        self._epochs_done = epochs_done
        self._model_width = model_width
        reference = options.learning_rate_reference_batch
        #: What the batch size multiplies the learning rate by
        self.scale = max(1.0, batch / reference) if reference else 1.0
        #: Where the learning rate reaches 0. A resume keeps the span with which the run began.
        self.span = span if self._type in SPANNING_SCHEDULES else None
        self._reductions = 0
        self._stalled = 0

    @property
    def rolls_back(self) -> bool:
        return self._can_reduce and not self._options.no_reload_on_learning_rate_reduce

    @property
    def _can_reduce(self) -> bool:
        return self._type == "plateau-reduce" and self._options.learning_rate_reduce_factor < 1

    def rate(self, update: int, epochs: float | None = None) -> float:
        """The learning rate of `update`, which counts from 1. Without `epochs`, its batches were the last taken."""
        options, epochs = self._options, self._epochs_done() if epochs is None else epochs
        warmup = options.learning_rate_warmup
        rate = options.initial_learning_rate * (min(1.0, update / warmup) if warmup else 1.0)
        ramp = options.learning_rate_ramp_epochs
        rate *= 1 + (self.scale - 1) * (min(1.0, epochs / ramp) if ramp else 1.0)
        match self._type:
            case "inv-sqrt-decay":
                return rate / math.sqrt(max(update, warmup))
            case "noam":
                return rate / math.sqrt(self._model_width * max(update, warmup))
            case "warm-hold-decay":
                fall = warmup / max(warmup, update - options.learning_rate_hold)
                return rate * math.pow(fall, options.learning_rate_decay_power)
            case "linear-decay":
                return rate * self._share_left(update, epochs)
            case "cosine-decay":
                return rate * math.sin(math.pi / 2 * self._share_left(update, epochs)) ** 2
            case "warmup-stable-decay":
                return rate * min(1.0, self._share_left(update, epochs) / options.learning_rate_decay_share)
        return rate * options.learning_rate_reduce_factor**self._reductions

    def peak(self, last: int | None, updates_in_epoch: int) -> float:
        """The highest rate up to the update `last`. It rises only in the warmup and in the ramp of linear scaling."""
        options = self._options
        ends = [
            min(last or math.inf, max(1, end))
            for end in (options.learning_rate_warmup, options.learning_rate_ramp_epochs * updates_in_epoch)
        ]
        updates = {math.ceil(end * step / _PLACES_TRIED) for end in ends for step in range(1, _PLACES_TRIED + 1)}
        return max(self.rate(update, update / updates_in_epoch if updates_in_epoch else 0) for update in updates)

    def is_below_minimum(self, update: int) -> bool:
        """A learning rate that equals the minimum is not below it, however it was rounded."""
        floor, is_warm = self._options.min_learning_rate or 0, update >= max(1, self._options.learning_rate_warmup)
        return is_warm and self.rate(update) < floor * (1 - 1e-9)

    def has_ended(self, update: int) -> bool:
        """Whether the learning rate is 0 for good after `update`."""
        return self._share_left(update, self._epochs_done()) == 0

    def check_lasts(self, limits: Span, update: int, batch_loader: BatchLoader, updates_in_epoch: int) -> None:
        """Refuses `limits` that lie past the end of the schedule, seen from `update`."""
        if not self.span or self._options.min_learning_rate:
            return
        wanted, left = (_updates_until(end, update, batch_loader, updates_in_epoch) for end in (limits, self.span))
        if wanted > left:
            ends = zip(("--max-updates", "--max-num-epochs"), self.span, strict=True)
            flags = " ".join(f"{name} {end}" for name, end in ends if end)
            raise UserError(
                f"This run's schedule, {self._type}, reaches a learning rate of 0 at {flags}, with which the run "
                f"began. Updates past that would learn nothing. Either keep {flags}; or train further from its best "
                "weights under a new schedule, with another --output and --finetune with this run's folder (for "
                "Trainer, load its params.best); or start again with the new length and --overwrite-output."
            )

    def apply(self, optimizer: Optimizer, update: int) -> None:
        for group in optimizer.param_groups:
            group["lr"] = self.rate(update)

    def after_update(self, epoch_has_ended: bool) -> None:
        """The built-in schedules need no stepping."""

    def after_checkpoint(self, improved: bool, update: int, score: float) -> bool:
        """Returns whether the learning rate was reduced."""
        options = self._options
        if self._type == "anneal":
            epoch, start = self._epochs_done(), options.learning_rate_anneal_epoch or math.inf
            missed = not improved and epoch >= options.learning_rate_anneal_min_epoch
            if self._reductions or missed or epoch >= start:
                self._reductions += 1
            return self._reductions > 0
        self._stalled = 0 if improved else self._stalled + 1
        on_plateau = not improved and self._stalled >= options.learning_rate_reduce_num_not_improved
        if not (self._can_reduce and on_plateau and update >= options.learning_rate_warmup):
            return False
        self._reductions, self._stalled = self._reductions + 1, 0
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"span": self.span, "cuts": self._reductions, "stalled": self._stalled}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.span, self._reductions, self._stalled = state["span"], state["cuts"], state["stalled"]

    def _share_left(self, update: int, epochs_done: float) -> float:
        updates, epochs = self.span or (None, None)
        done = max(update / updates if updates else 0.0, epochs_done / epochs if epochs else 0.0)
        return max(0.0, 1 - done)


class CustomSchedule:
    """The methods of `Schedule`, for an optimizer that the user has built and for its scheduler, if it has one."""

    span = None
    scale = 1.0
    rolls_back = False

    def __init__(self, custom: CustomOptimizer) -> None:
        self._custom = custom
        #: The settings as the user has made them, before the scheduler or a callback changed any
        self._given = _settings_by_title(self._groups(), self._scheduler_state())

    def rate(self, update: int) -> float:
        return float(self._custom.optimizer.param_groups[0]["lr"])

    def peak(self, last: int | None, updates_in_epoch: int) -> float:
        steps = (last or _MOST_STEPS_TRIED) // (updates_in_epoch or 1 if self._custom.steps_by_epoch else 1)
        with contextlib.closing(self._rates_ahead()) as rates:
            return max([self._highest_rate(), *itertools.islice(rates, min(steps, _MOST_STEPS_TRIED))])

    def is_below_minimum(self, update: int) -> bool:
        return False

    def has_ended(self, update: int) -> bool:
        return bool(self._custom.scheduler) and not self._highest_rate() and self._steps_to_end(_STEPS_AT_ZERO) == 0

    def check_lasts(self, limits: Span, update: int, batch_loader: BatchLoader, updates_in_epoch: int) -> None:
        """Without `limits` nobody has asked for more than the schedule has, and the run ends with it."""
        wanted, by_epoch = _updates_until(limits, update, batch_loader, updates_in_epoch), self._custom.steps_by_epoch
        if not any(limits) or not (updates_in_epoch or (not by_epoch and not limits[1])):
            return
        done, steps = (
            (batch_loader.epoch, math.ceil(wanted / updates_in_epoch)) if by_epoch else (update, math.ceil(wanted))
        )
        left = self._steps_to_end(min(steps, _MOST_STEPS_TRIED))
        if left is not None and steps - left > _ROUNDING * (done + steps) + (0 if by_epoch else 1):
            unit, limit = ("epochs", "max_num_epochs") if by_epoch else ("updates", "max_updates")
            raise UserError(
                f"The scheduler leaves the learning rate at 0 after {done + left:,} {unit}, but the run would go on "
                f"to {done + steps:,} and learn nothing more. Either give {limit}={done + left}; or make the "
                "scheduler as long as the run. A resumed scheduler keeps its length, so for a run that has begun, load "
                "params.best into the model and train in another output folder."
            )

    def apply(self, optimizer: object, update: int) -> None:
        """The scheduler has set the learning rates."""

    def after_update(self, epoch_has_ended: bool) -> None:
        scheduler = self._custom.scheduler
        is_due = epoch_has_ended or not self._custom.steps_by_epoch
        if scheduler and is_due and not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()

    def after_checkpoint(self, improved: bool, update: int, score: float) -> bool:
        before = self.rate(update)
        if isinstance(self._custom.scheduler, ReduceLROnPlateau):
            self._custom.scheduler.step(score)
        return self.rate(update) < before

    def state_dict(self) -> dict[str, Any]:
        return {"groups": self._groups(), "scheduler": self._scheduler_state(), "given": self._given}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A setting that the user has changed takes effect, unless it is the scheduler's. The log tells either way."""
        scheduler, before, now = self._custom.scheduler, state["given"], self._given
        reached = _settings_by_title(state["groups"], state["scheduler"])
        # An optimizer that has been used for this run has the values that the run has reached.
        changed = [title for title in before if now.get(title) not in (None, before[title], reached.get(title))]
        self._given = now | before
        if scheduler:
            scheduler.load_state_dict(state["scheduler"])
        for index, (group, settings) in enumerate(
            zip(self._custom.optimizer.param_groups, state["groups"], strict=True)
        ):
            for name, value in settings.items():
                title = _title(name, index)
                if title in changed and not (scheduler and name in _SCHEDULED):
                    logger.info("The optimizer's %s changes from %s to %s.", title, reached[title], now[title])
                    self._given[title] = now[title]
                    changed.remove(title)
                else:
                    group[name] = value
        if changed:
            logger.warning(
                "A resumed scheduler goes on as it began, so these changes have no effect: %s. To use them, load "
                "params.best into the model and train in another output folder.",
                "; ".join(f"{title}, {before[title]} -> {now[title]}" for title in changed),
            )

    def _highest_rate(self) -> float:
        return max(0.0, *(float(group["lr"]) for group in self._custom.optimizer.param_groups))

    def _steps_to_end(self, most: int) -> int | None:
        """After how many of its steps the scheduler stays at 0, if it does so within the next `most`."""
        with contextlib.closing(self._rates_ahead()) as rates:
            steps = 0
            for is_zero, stretch in itertools.groupby(rates, lambda rate: not rate):
                length = sum(1 for _ in itertools.islice(stretch, _STEPS_AT_ZERO if is_zero else most - steps))
                if is_zero and length == _STEPS_AT_ZERO:
                    return steps
                if (steps := steps + length) >= most:
                    break
        return None

    def _rates_ahead(self) -> Generator[float, None, None]:
        """The highest rate, now and after each further step. Closing this puts the scheduler back."""
        optimizer, scheduler = self._custom.optimizer, self._custom.scheduler
        if not scheduler or isinstance(scheduler, ReduceLROnPlateau):
            return
        groups, state = optimizer.param_groups, copy.deepcopy(scheduler.state_dict())
        copies = zip(copy.deepcopy(self._groups()), groups, strict=True)
        optimizer.param_groups = [settings | {"params": group["params"]} for settings, group in copies]
        try:
            # It warns of steps without the optimizer's. And it may raise past its end, where no run need ever get.
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
                while True:
                    yield self._highest_rate()
                    scheduler.step()
        finally:
            scheduler.load_state_dict(state)
            optimizer.param_groups = groups

    def _groups(self) -> list[dict[str, Any]]:
        groups = self._custom.optimizer.param_groups
        return [{name: value for name, value in group.items() if name != "params"} for group in groups]

    def _scheduler_state(self) -> dict[str, Any] | None:
        return self._custom.scheduler.state_dict() if self._custom.scheduler else None


def _updates_until(end: Span, update: int, batch_loader: BatchLoader, updates_in_epoch: int) -> float:
    """The updates from `update` to `end`. An epoch of unknown length counts as longer than any limit in updates."""
    updates, epochs = end
    by_epochs = (epochs - batch_loader.epochs_done) * (updates_in_epoch or 2**53) if epochs else math.inf
    return min(updates - update if updates else math.inf, by_epochs)


def _title(name: str, group: int) -> str:
    return f"{name} of group {group}"


def _settings_by_title(groups: Sequence[Mapping[str, Any]], scheduler: Mapping[str, Any] | None) -> dict[str, str]:
    """The values are text, which compares alike for numbers and tensors."""
    settings = {_title(name, index): value for index, group in enumerate(groups) for name, value in group.items()}
    settings |= {f"{name} of the scheduler": value for name, value in (scheduler or {}).items() if name != "_last_lr"}
    return {title: repr(value) for title, value in settings.items()}
