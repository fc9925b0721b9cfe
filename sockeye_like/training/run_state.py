"""The parts of a run that change as it trains, and that a training state therefore holds."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from sockeye_like.core.callbacks import TrainState
from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.core.protocols import Job, Metric
from sockeye_like.training.checkpoint.history import History, MonitoredMetric
from sockeye_like.training.checkpoint.store import State
from sockeye_like.training.early_stopping import DIVERGENCE_ADVICE, Stopping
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
        directions = dict(settings.metrics) | {metric.name: metric.higher_is_better for metric in custom_metrics}
        optimized, cached = settings.stopping.optimized_metric, settings.checkpoints.cache_metric
        self.criterion = MonitoredMetric(optimized, directions[optimized])
        self.cache_criterion = MonitoredMetric(cached, directions[cached])
        self.batches_per_update = workers * settings.optimization.update_interval
        self.step = step
        self.batch_loader = job.batch_loader
        self.progress = Progress()
        self.history = History()
        self.unit = job.unit
        self._reports_loss = "loss" in settings.metrics
        self.schedule = _build_schedule(job, settings, self.batches_per_update)
        self.stopping = Stopping(
            settings.stopping,
            self.criterion,
            self.progress,
            self.history,
            self.batch_loader,
            patience=settings.patience,
            min_learning_rate=settings.schedule.min_learning_rate,
            is_below_minimum=self.schedule.is_below_minimum,
            has_schedule_ended=self.schedule.has_ended,
            validates_first=job.start.is_validated_first,
        )

    @property
    def updates_in_epoch(self) -> int:
        return math.ceil(self.batch_loader.batches_in_epoch / self.batches_per_update)

    def advance(self) -> UpdateResult:
        """Make the next update."""
        progress, step = self.progress, self.step
        epoch, batches = self.batch_loader.epoch, self.batch_loader.take(self.batches_per_update)
        if threads := step.loader.threads:
            step.prefetch(self.batch_loader.peek(self.batches_per_update * threads), progress.batches + len(batches))
        self.schedule.apply(step.optimizer, progress.updates + 1)
        result = step.update(batches, progress.batches, progress.updates + 1)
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

    def means(self, meter: Meter) -> dict[str, float]:
        return meter.means(self._reports_loss)

    def outcome(self) -> TrainState:
        rows = self.history.all_rows
        best = self.criterion.best(rows)
        return TrainState(
            updates=self.progress.updates,
            checkpoint=len(rows),
            best_checkpoint=best,
            best_metric=self.criterion.value(rows[best - 1]) if rows else None,
            converged=bool(rows and rows[-1]["converged"]),
        )

    def state_dict(self, step_state: dict[str, Any]) -> State:
        """The caller brings the training step's state, which is large and of which it already has a copy."""
        state: State = {"learner": step_state} | {name: part.state_dict() for name, part in self._small_parts().items()}
        if self.step.muon_matrices is not None:
            state["muon_matrices"] = self.step.muon_matrices
        return state

    def load_state_dict(self, state: State) -> None:
        self.step.load_state_dict(state["learner"])
        for name, part in self._small_parts().items():
            part.load_state_dict(state[name])
        rows = self.history.rows
        if rows and rows[-1]["updates"] == self.progress.updates:
            # The resume may have another patience.
            rows[-1]["converged"] = self.stopping.has_converged()

    def _small_parts(self) -> dict[str, Any]:
        """In the order of loading: stopping looks at the history."""
        return {
            "feed": self.batch_loader,
            "progress": self.progress,
            "history": self.history,
            "schedule": self.schedule,
            "stopping": self.stopping,
            "precision": self.step.precision,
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


def _build_schedule(job: Job, settings: TrainerSettings, batches_per_update: int) -> Schedule | CustomSchedule:
    if job.custom_optimizer:
        return CustomSchedule(job.custom_optimizer)
    effective_batch = batches_per_update * (job.batch_size or 0)
    if settings.schedule.learning_rate_reference_batch and not effective_batch:
        raise UserError("learning_rate_reference_batch needs training data that has a batch_size.")
    span = settings.stopping.max_updates, settings.stopping.max_num_epochs
    return Schedule(
        settings.schedule, span, lambda: job.batch_loader.epochs_done, settings.model_width or 1, effective_batch
    )
