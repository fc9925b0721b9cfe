"""When a run ends. Each answer is a function of state that all workers share, so they all get the same one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from sockeye_like.config.options import flag
from sockeye_like.core.protocols import Job
from sockeye_like.training.checkpoint.history import History, MonitoredMetric, Row
from sockeye_like.training.optim.schedule import CustomSchedule, Schedule
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.progress import Progress

DIVERGENCE_ADVICE = "Start again with a lower learning rate, a longer warmup or gradient clipping."

_UNITS = {"updates": "updates", "samples": "examples", "num_epochs": "epochs"}


class StoppingRules:
    def __init__(
        self,
        settings: TrainerSettings,
        job: Job,
        monitored: MonitoredMetric,
        schedule: Schedule | CustomSchedule,
        progress: Progress,
        history: History,
    ) -> None:
        self._options, self._patience = settings.stopping, settings.patience
        self._min_learning_rate = settings.schedule.min_learning_rate
        self._batch_loader, self._validates_first = job.batch_loader, job.start.is_validated_first
        self._monitored, self._schedule, self._progress, self._history = monitored, schedule, progress, history
        self._last_checkpoint = self._options.max_checkpoints
        if self._last_checkpoint and self._validates_first:
            # The checkpoint of the first weights does not count.
            self._last_checkpoint += 1

    def describe(self) -> str:
        options = self._options
        rules = self._limits(
            "max", _UNITS | {"seconds": "seconds, at a checkpoint", "checkpoints": "further checkpoints"}
        )
        if self._min_learning_rate:
            rules.append(f"the learning rate falls below {self._min_learning_rate:g}")
        if self._patience is not None:
            rule = f"{self._patience} checkpoints without improvement in {self._monitored.name}"
            if options.checkpoint_improvement_threshold:
                rule += f" of more than {options.checkpoint_improvement_threshold:g}"
            if minimums := self._limits("min", _UNITS):
                rule += f" but not before {' and '.join(minimums)}"
            if options.max_num_checkpoint_not_improved is None:
                rule += " (the default, as no stopping flag is given)"
            rules.append(rule)
        return f"after {', or '.join(rules)}" if rules else "never by itself"

    def reason(self) -> str | None:
        """Why the run ends here, if it does."""
        reason = self.reason_before_schedule()
        if not reason and self._schedule.has_ended(self._progress.updates):
            return "the schedule has ended, at a learning rate of 0"
        return reason

    def reason_before_schedule(self) -> str | None:
        """Patience or a limit that ends the run here, whatever its schedule has left."""
        options, rows = self._options, self._history.rows
        if rows and rows[-1]["updates"] == self._progress.updates and self.has_converged():
            return f"{self._monitored.name} has not improved enough for {self._patience} checkpoints"
        reached = self._counts() | {"seconds": rows[-1]["time-elapsed"] if rows else 0}
        for name, count in reached.items():
            if (limit := getattr(options, f"max_{name}")) and count >= limit:
                return f"{flag(f'max_{name}')} {limit} is reached"
        if self._schedule.is_below_minimum(self._progress.updates):
            return f"the learning rate has fallen below --min-learning-rate {self._min_learning_rate:g}"
        if self._last_checkpoint and len(rows) >= self._last_checkpoint:
            return f"--max-checkpoints {options.max_checkpoints} is reached"
        return None

    def has_converged(self) -> bool:
        """Whether patience has run out. Checkpoints without a score count neither way."""
        options, patience = self._options, self._patience
        scores = list(self._monitored.scores(self._history.rows).values())
        too_early = any(count < (getattr(options, f"min_{name}") or 0) for name, count in self._counts().items())
        if patience is None or too_early or len(scores) <= patience:
            return False
        gain = max(scores) - max(scores[: len(scores) - patience])
        return gain <= options.checkpoint_improvement_threshold

    def last_update(self, updates_in_epoch: int, checkpoint_interval: int) -> int | None:
        """An estimate of where the limits will end the run."""
        options, progress = self._options, self._progress
        ends: list[float] = [options.max_updates] if options.max_updates else []
        if options.max_num_epochs and updates_in_epoch:
            ends.append(options.max_num_epochs * updates_in_epoch)
        if options.max_samples and progress.samples:
            ends.append(options.max_samples * progress.updates / progress.samples)
        if self._last_checkpoint:
            # The checkpoint of the first weights takes no updates, even where it is still to come.
            remaining = self._last_checkpoint - max(len(self._history.rows), self._validates_first)
            ends.append((progress.updates // checkpoint_interval + remaining) * checkpoint_interval)
        return math.ceil(min(ends)) if ends else None

    def state_dict(self) -> dict[str, Any]:
        return {"max_checkpoints": self._options.max_checkpoints, "last_checkpoint": self._last_checkpoint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """--max-checkpoints counts from here, unless the previous launch had the same value and did not get there."""
        further, done = self._options.max_checkpoints, len(self._history.rows)
        if further:
            unfinished = state["max_checkpoints"] == further and done < state["last_checkpoint"]
            self._last_checkpoint = state["last_checkpoint"] if unfinished else done + further

    def _counts(self) -> dict[str, float]:
        return {
            "updates": self._progress.updates,
            "samples": self._progress.samples,
            "num_epochs": self._batch_loader.epoch,
        }

    def _limits(self, bound: str, units: Mapping[str, str]) -> list[str]:
        """The "min" or "max" settings that are set, each with its unit."""
        return [
            f"{limit:,} {unit}" for name, unit in units.items() if (limit := getattr(self._options, f"{bound}_{name}"))
        ]


def has_diverged(earlier: Sequence[Row], loss: float, perplexity: float | None, chance_perplexity: float) -> bool:
    """A model that is worse than chance has diverged only if it once was better."""
    ceiling = 2 * chance_perplexity
    if not math.isfinite(loss) or (perplexity == math.inf and ceiling < math.inf):
        return True
    return (perplexity or 0) > ceiling and any(row["perplexity-val"] < ceiling for row in earlier)
