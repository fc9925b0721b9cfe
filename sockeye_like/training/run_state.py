"""The parts of a run that change as it trains, and that a training state therefore holds."""

import functools
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from sockeye_like.core.callbacks import TrainState
from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.core.protocols import Job, Metric
from sockeye_like.storage.migrations import State
from sockeye_like.training.checkpoint.history import History, MonitoredMetric
from sockeye_like.training.early_stopping import DIVERGENCE_ADVICE, StoppingRules
from sockeye_like.training.optim.schedule import CustomSchedule, Schedule
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.progress import Meter, Progress
from sockeye_like.training.step import TrainingStep, UpdateResult

logger = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 25
MIN_LOSS_SCALE = 1.0


class RunState:
    """Nothing here depends on a worker's rank, so a run can resume on any number of workers."""

    def __init__(
        self, job: Job, step: TrainingStep, settings: TrainerSettings, custom_metrics: Sequence[Metric], workers: int
    ) -> None:
        directions = settings.directions(custom_metrics)
        optimized, cached = settings.stopping.optimized_metric, settings.checkpoints.cache_metric
        self.monitored = MonitoredMetric(optimized, directions[optimized])
        self.cache_metric = MonitoredMetric(cached, directions[cached])
        self.batches_per_update = settings.batches_in_update(workers)
        self.step = step
        self.batch_loader = job.batch_loader
        self.progress = Progress()
        self.history = History()
        self.unit = job.unit
        self._checkpoints, self._validates_first = settings.checkpoints, job.start.is_validated_first
        self._reports_loss = "loss" in settings.metrics
        self._limits = settings.stopping.max_updates, settings.stopping.max_num_epochs
        self.schedule = self._build_schedule(job, settings)
        self.stopping = StoppingRules(settings, job, self.monitored, self.schedule, self.progress, self.history)

    @property
    def updates_in_epoch(self) -> int:
        return math.ceil(self.batch_loader.batches_in_epoch / self.batches_per_update)

    @property
    def checkpoint_interval(self) -> int:
        """It is 0 where checkpoints go by epochs of unknown length."""
        return (
            self.updates_in_epoch if self._checkpoints.checkpoint_each_epoch else self._checkpoints.checkpoint_interval
        )

    def last_update(self) -> int | None:
        """An estimate of where the limits will end the run."""
        return self.stopping.last_update(
            self.updates_in_epoch, self.checkpoint_interval or self._checkpoints.checkpoint_interval
        )

    def checkpoints_until(self, end: int) -> int:
        """How many a run has made that ends at this update."""
        return math.ceil(end / (self.checkpoint_interval or end)) + self._validates_first

    def peak_rate(self) -> float:
        return self.schedule.peak(self.last_update(), self.updates_in_epoch)

    def advance(self) -> UpdateResult:
        """Make the next update."""
        progress, step = self.progress, self.step
        with step.clock.phase("loading"):
            epoch, batches = self.batch_loader.epoch, self.batch_loader.take(self.batches_per_update)
        self.schedule.apply(step.optimizer, progress.updates + 1)
        prefetch = functools.partial(self._prefetch, progress.batches + len(batches))
        result = step.update(batches, progress.batches, progress.updates + 1, prefetch)
        self.schedule.after_update(self.batch_loader.epoch > epoch)
        progress.updates += 1
        progress.batches += len(batches)
        progress.samples += sum(batch.examples for batch in batches)
        progress.skipped_in_a_row = 0 if result.applied else progress.skipped_in_a_row + 1
        if result.applied:
            progress.since_checkpoint += result.meter
        else:
            self._report_skipped_update(result.loss_scale)
        return result

    def start_clock(self) -> None:
        self._started = time.monotonic() - self.progress.seconds

    def elapsed(self) -> float:
        """The seconds of training over all launches, by this worker's clock."""
        return time.monotonic() - self._started

    def check_schedule_lasts(self) -> None:
        """Refuses limits that ask for updates at a learning rate of 0."""
        if not self.stopping.reason_before_schedule():
            self.schedule.check_lasts(self._limits, self.progress.updates, self.batch_loader, self.updates_in_epoch)

    def means(self, meter: Meter) -> dict[str, float]:
        return meter.means(self._reports_loss)

    def outcome(self) -> TrainState:
        rows = self.history.all_rows
        best = self.monitored.best(rows)
        return TrainState(
            updates=self.progress.updates,
            checkpoint=len(rows),
            best_checkpoint=best,
            best_metric=self.monitored.value(rows[best - 1]) if rows else None,
            converged=bool(rows and rows[-1]["converged"]),
        )

    def state_dict(self, trainer_state: dict[str, Any]) -> State:
        """The caller brings the trainer state, which is large and which it has already gathered."""
        parts = {name: part.state_dict() for name, part in self._small_parts().items()}
        choices = {"muon_matrices": self.step.muon_matrices, "higher_is_better": self.monitored.higher_is_better}
        return {"learner": trainer_state, **choices, **parts}

    def load_state_dict(self, state: State) -> None:
        self.step.load_state_dict(state["learner"])
        for name, part in self._small_parts().items():
            part.load_state_dict(state[name])
        rows = self.history.rows
        if rows and rows[-1]["updates"] == self.progress.updates:
            # The resume may have another patience.
            rows[-1]["converged"] = self.stopping.has_converged()

    def _prefetch(self, first_number: int) -> None:
        step, size = self.step, self.batches_per_update
        coming = self.batch_loader.peek(size * step.loader.threads) if step.loader.threads else []
        for start in range(0, len(coming), size):
            step.loader.prefetch(step.passes(coming[start : start + size], first_number + start))

    def _build_schedule(self, job: Job, settings: TrainerSettings) -> Schedule | CustomSchedule:
        if job.custom_optimizer:
            return CustomSchedule(job.custom_optimizer)
        batch = self.batches_per_update * (job.batch_size or 0)
        if settings.schedule.learning_rate_reference_batch and not batch:
            raise UserError("learning_rate_reference_batch needs training data that has a batch_size.")
        width = settings.model_width or 1
        return Schedule(settings.schedule, self._limits, lambda: job.batch_loader.epochs_done, width, batch)

    def _small_parts(self) -> dict[str, Any]:
        """They are loaded in this order, since the stopping rules look at the history."""
        return {
            "feed": self.batch_loader,
            "progress": self.progress,
            "history": self.history,
            "schedule": self.schedule,
            "stopping": self.stopping,
            "precision": self.step.precision,
            "cut": self.step.sizer,
        }

    def _report_skipped_update(self, loss_scale: float) -> None:
        """Ends the run if it cannot recover."""
        precision, progress = self.step.precision, self.progress
        if loss_scale < MIN_LOSS_SCALE:
            cause = f"The float16 loss scale has fallen below its minimum of {MIN_LOSS_SCALE:g}"
        elif progress.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            cause = f"The gradient has not been finite for {MAX_SKIPPED_IN_A_ROW} updates in a row"
        elif precision.is_float16:
            logger.info("Update %d overflowed and is skipped; the loss scale is %g.", progress.updates, loss_scale)
            return
        else:
            logger.warning("Update %d is skipped: its gradient is not finite.", progress.updates)
            return
        remedy = (
            "Resume with --amp --amp-dtype bfloat16, which has the range of float32, or without mixed precision."
            if precision.is_float16
            else DIVERGENCE_ADVICE
        )
        raise RunFailed(f"{cause}, at update {progress.updates}. The last good checkpoint is kept. {remedy}")
