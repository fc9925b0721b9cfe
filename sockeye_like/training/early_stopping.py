"""When a run ends. Each answer is a function of state that all workers share, so they all get the same one."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sockeye_like.config.options import flag
from sockeye_like.config.training import TrainerSettings
from sockeye_like.core.protocols import Feed
from sockeye_like.training.checkpoint.history import Criterion, History, Row
from sockeye_like.training.progress import Progress

_UNITS = {"updates": "updates", "samples": "examples", "num_epochs": "epochs"}


class Stopping:
    def __init__(
        self,
        options: TrainerSettings,
        criterion: Criterion,
        progress: Progress,
        history: History,
        feed: Feed,
        is_below_floor: Callable[[int], bool],
        validates_first: bool,
    ) -> None:
        self._options = options
        self._criterion = criterion
        self._progress = progress
        self._history = history
        self._feed = feed
        self._is_below_floor = is_below_floor
        self._last_checkpoint = options.stopping.max_checkpoints and options.stopping.max_checkpoints + validates_first

    def describe(self) -> str:
        options = self._options
        units = _UNITS | {"seconds": "seconds, at a checkpoint", "checkpoints": "further checkpoints"}
        rules = [
            f"{limit:,} {unit}" for name, unit in units.items() if (limit := getattr(options.stopping, f"max_{name}"))
        ]
        if options.schedule.min_learning_rate:
            rules.append(f"the rate falls below {options.schedule.min_learning_rate:g}")
        if options.patience is not None:
            threshold = options.stopping.checkpoint_improvement_threshold
            rule = f"{options.patience} checkpoints without improvement in {self._criterion.name}"
            rule += f" of more than {threshold:g}" if threshold else ""
            least = [
                f"{count:,} {unit}"
                for name, unit in _UNITS.items()
                if (count := getattr(options.stopping, f"min_{name}"))
            ]
            rule += f" but not before {' and '.join(least)}" if least else ""
            rules.append(
                rule
                + " (the default, as no stopping flag is given)"
                * (options.stopping.max_num_checkpoint_not_improved is None)
            )
        return f"after {', or '.join(rules)}" if rules else "never by itself"

    def reason(self) -> str | None:
        options, rows = self._options, self._history.rows
        if rows and rows[-1]["updates"] == self._progress.updates and self.has_converged():
            return f"{self._criterion.name} has not improved enough for {options.patience} checkpoints"
        reached = self._counts() | {"seconds": rows[-1]["time-elapsed"] if rows else 0}
        for name, count in reached.items():
            if (limit := getattr(options.stopping, f"max_{name}")) and count >= limit:
                return f"{flag(f'max_{name}')} {limit} is reached"
        if self._is_below_floor(self._progress.updates):
            return f"the rate has fallen below --min-learning-rate {options.schedule.min_learning_rate:g}"
        if self._last_checkpoint and len(rows) >= self._last_checkpoint:
            return f"--max-checkpoints {options.stopping.max_checkpoints} is reached"
        return None

    def has_converged(self) -> bool:
        """Checkpoints without a score count neither way."""
        patience = self._options.patience
        merits = list(self._criterion.merits(self._history.rows).values())
        too_early = any(
            count < (getattr(self._options.stopping, f"min_{name}") or 0) for name, count in self._counts().items()
        )
        if patience is None or too_early or len(merits) <= patience:
            return False
        gain = max(merits) - max(merits[: len(merits) - patience])
        return gain <= self._options.stopping.checkpoint_improvement_threshold

    def last_update(self, batches_per_update: int) -> int | None:
        """An estimate of where the limits will end the run, for the progress bar."""
        options, progress = self._options, self._progress
        ends: list[float] = [options.stopping.max_updates] if options.stopping.max_updates else []
        in_epoch = math.ceil(self._feed.batches_in_epoch / batches_per_update)
        if options.stopping.max_num_epochs:
            ends.append(options.stopping.max_num_epochs * in_epoch)
        if options.stopping.max_samples and progress.samples:
            ends.append(options.stopping.max_samples * progress.updates / progress.samples)
        if self._last_checkpoint:
            to_go = self._last_checkpoint - len(self._history.rows)
            interval = (
                in_epoch if options.checkpoints.checkpoint_each_epoch else options.checkpoints.checkpoint_interval
            )
            ends.append((progress.updates // interval + to_go) * interval)
        return math.ceil(min(ends)) if ends else None

    def state_dict(self) -> dict[str, Any]:
        return {"max_checkpoints": self._options.stopping.max_checkpoints, "last_checkpoint": self._last_checkpoint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """--max-checkpoints counts from here, unless the launch before was cut short on the way to the same goal."""
        further, done = self._options.stopping.max_checkpoints, len(self._history.rows)
        if further:
            unfinished = state["max_checkpoints"] == further and done < state["last_checkpoint"]
            self._last_checkpoint = state["last_checkpoint"] if unfinished else done + further

    def _counts(self) -> dict[str, float]:
        return {"updates": self._progress.updates, "samples": self._progress.samples, "num_epochs": self._feed.epoch}


def has_diverged(earlier: Sequence[Row], loss: float, perplexity: float | None, chance_perplexity: float) -> bool:
    """A model that is worse than chance has diverged only if it once was better."""
    ceiling = 2 * chance_perplexity
    if not math.isfinite(loss) or (perplexity == math.inf and ceiling < math.inf):
        return True
    return (perplexity or 0) > ceiling and any(row["perplexity-val"] < ceiling for row in earlier)
