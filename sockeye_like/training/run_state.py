"""The parts of a run that change as it trains. Every worker holds the same, so a saved state is for any of them."""

import logging
from typing import Any

from sockeye_like.config.training import TrainerSettings
from sockeye_like.core.callbacks import Hooks, TrainState
from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.core.protocols import Job
from sockeye_like.training.checkpoint.history import Criterion, History
from sockeye_like.training.checkpoint.states import State
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.early_stopping import Stopping
from sockeye_like.training.optim.own_schedule import OwnSchedule
from sockeye_like.training.optim.schedule import Schedule
from sockeye_like.training.precision.modes import Precision
from sockeye_like.training.progress import Progress
from sockeye_like.training.step import Learner, Update
from sockeye_like.training.tally import Tally

logger = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 25
LEAST_LOSS_SCALE = 1.0


class RunState:
    def __init__(
        self, job: Job, options: TrainerSettings, hooks: Hooks, precision: Precision, workers: Workers
    ) -> None:
        directions = dict(options.metrics) | {metric.name: metric.higher_is_better for metric in hooks.metrics}
        self.criterion = Criterion(options.stopping.optimized_metric, directions[options.stopping.optimized_metric])
        self.cache_criterion = Criterion(options.checkpoints.cache_metric, directions[options.checkpoints.cache_metric])
        self.batches_per_update = workers.count * options.optimization.update_interval
        self.feed = job.feed
        self.progress = Progress()
        self.history = History()
        self.unit = job.unit
        self._reports_loss = "loss" in options.metrics
        span = options.stopping.max_updates, options.stopping.max_num_epochs
        batch = self.batches_per_update * (job.batch_size or 0)
        if options.schedule.learning_rate_reference_batch and not batch:
            raise UserError("learning_rate_reference_batch needs training data that has a batch_size.")
        self.schedule = (
            OwnSchedule(job.own_optimizer)
            if job.own_optimizer
            else Schedule(options.schedule, span, lambda: job.feed.epochs_done, options.model_width or 1, batch)
        )
        self.stopping = Stopping(
            options,
            self.criterion,
            self.progress,
            self.history,
            self.feed,
            self.schedule.is_below_floor,
            job.start.is_validated_first,
        )
        cheapest = min(job.validation, key=lambda batch: batch.count)
        self.learner = Learner(job, cheapest, options, precision, workers)

    def advance(self) -> Update:
        """Make the next update."""
        progress, learner = self.progress, self.learner
        epoch, batches = self.feed.epoch, self.feed.take(self.batches_per_update)
        if learner.loader.threads:
            learner.expect(
                self.feed.peek(self.batches_per_update * learner.loader.threads), progress.batches + len(batches)
            )
        self.schedule.apply(learner.optimizer, progress.updates + 1)
        result = learner.update(batches, progress.batches, progress.updates + 1)
        self.schedule.follow(self.feed.epoch > epoch)
        progress.updates += 1
        progress.batches += len(batches)
        progress.samples += sum(batch.examples for batch in batches)
        progress.skipped_in_a_row = 0 if result.applied else progress.skipped_in_a_row + 1
        if result.applied:
            progress.since_checkpoint += result.tally
        else:
            self._judge_skip()
        return result

    def means(self, tally: Tally) -> dict[str, float]:
        return tally.means(self._reports_loss)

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

    def state_dict(self, learner_state: dict[str, Any]) -> State:
        """The caller brings the learner's state, which is large and of which it already has a copy."""
        return {"learner": learner_state} | {name: part.state_dict() for name, part in self._small_parts().items()}

    def load_state_dict(self, state: State) -> None:
        self.learner.load_state_dict(state["learner"])
        for name, part in self._small_parts().items():
            part.load_state_dict(state[name])

    def _small_parts(self) -> dict[str, Any]:
        """In the order of loading: stopping looks at the history."""
        return {
            "feed": self.feed,
            "progress": self.progress,
            "history": self.history,
            "schedule": self.schedule,
            "stopping": self.stopping,
            "precision": self.learner.precision,
        }

    def _judge_skip(self) -> None:
        precision, progress = self.learner.precision, self.progress
        if precision.scale < LEAST_LOSS_SCALE:
            cause = f"The float16 loss scale has fallen below its floor of {LEAST_LOSS_SCALE:g}"
        elif progress.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            cause = f"The gradient has not been finite for {MAX_SKIPPED_IN_A_ROW} updates in a row"
        elif precision.is_float16:
            logger.info("Update %d overflowed and is skipped; the loss scale is %g.", progress.updates, precision.scale)
            return
        else:
            logger.warning("Update %d is skipped: its gradient is not finite.", progress.updates)
            return
        remedy = (
            "Resume with --amp --amp-dtype bfloat16, which has the range of float32, or without mixed precision"
            if precision.is_float16
            else "Start again with a lower rate, a longer warm-up or gradient clipping"
        )
        raise RunFailed(f"{cause}, at update {progress.updates}. The last good checkpoint is kept. {remedy}.")
