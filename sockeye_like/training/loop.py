"""The training loop. Every worker runs it, and all take the same branches."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence

from sockeye_like.config.options import plain_values
from sockeye_like.core.callbacks import CheckpointEvent, EndEvent, Hooks, StartEvent, TrainState, UpdateEvent
from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.core.metric_names import DECODING_TIMES
from sockeye_like.core.protocols import Job, Metric
from sockeye_like.device import cuda
from sockeye_like.storage.model_dir import AVERAGE_NAME, params_name
from sockeye_like.training.callbacks import CallbackFailed, Callbacks
from sockeye_like.training.checkpoint.averaging import average_weights, top_files
from sockeye_like.training.checkpoint.history import Row, loss_name
from sockeye_like.training.checkpointer import Checkpointer
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.early_stopping import DIVERGENCE_ADVICE, has_diverged
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.preemption import Preemption
from sockeye_like.training.progress import Meter
from sockeye_like.training.reporting.charts import Charts
from sockeye_like.training.reporting.monitor import Monitor
from sockeye_like.training.reporting.summary import format_score, log_checkpoint, log_end, log_epoch
from sockeye_like.training.reporting.timing import Profile, report_times
from sockeye_like.training.reporting.trackers.group import Trackers
from sockeye_like.training.reporting.trackers.tensorboard import write_embeddings
from sockeye_like.training.run_state import RunState
from sockeye_like.training.supervision.signals import Abandoned, Cancelled
from sockeye_like.training.supervision.watchdog import Watchdog
from sockeye_like.training.validation import Decoded, Validator

logger = logging.getLogger(__name__)

MAX_UNSCORED_IN_A_ROW = 10


class Loop:
    def __init__(
        self,
        job: Job,
        run: RunState,
        checkpointer: Checkpointer,
        settings: TrainerSettings,
        hooks: Hooks,
        metrics: Sequence[Metric],
        workers: Workers,
        watchdog: Watchdog,
    ) -> None:
        self._job, self._run, self._settings, self._workers = job, run, settings, workers
        self._checkpointer, self._folder = checkpointer, checkpointer.folder
        self._options, self._log_options = settings.checkpoints, settings.log
        self._callbacks = Callbacks(hooks, run, settings, workers)
        self._preemption = Preemption(job.task.model, run, checkpointer, workers, watchdog, settings.overwrite_output)
        self._validator = Validator(job, run.step, metrics, workers, watchdog.stop)
        self._has_custom_metrics = bool(metrics)
        #: The decoder's scores that are worth showing, and the user's
        self._score_names = [*(job.decoder.shown if job.decoder else ()), *(metric.name for metric in metrics)]
        recorded = (*job.decoder.scorers, *DECODING_TIMES) if job.decoder else ()
        self._only_recorded = {f"{name}-val" for name in recorded if name not in self._score_names}
        self._charts: Charts | None = None
        self._clock, self._profiled_updates = run.step.clock, settings.execution.profile
        self._profile: Profile | None = None
        self._last_failure = "No checkpoint could be scored"

    def fit(self) -> TrainState:
        run, first_update = self._run, self._run.progress.updates
        run.start_clock()
        with self._preemption.guarding() as cleanup:
            self._start_reporting(cleanup)
            try:
                self._start()
                reason = self._train()
                return self._finish(reason, run.progress.updates - first_update)
            except CallbackFailed as failure:
                logger.info("A callback has ended the run with %s.", type(failure.error).__name__)
                # A state without updates would only bind the next launch to these settings.
                if run.progress.updates:
                    self._checkpointer.save_state()
                    logger.info("%s", self._preemption.how_to_resume())
                raise

    def _start(self) -> None:
        run, rows = self._run, self._run.history.all_rows
        best = self._folder.path / params_name(run.monitored.best(rows)) if rows else None
        with self._preemption.interruptible():
            self._callbacks.send(StartEvent, params_path=best)
        self._clock.lap()
        if self._is_unscored() and rows[-1]["updates"] == run.progress.updates:
            # Otherwise a run that has ended for want of its metric could never end well.
            self._checkpoint(is_scheduled=not run.history.provisional, is_repeat=True)
            self._preemption.exit_if_requested()

    def _train(self) -> str:
        """Returns the reason for stopping. A run ends with a checkpoint, whether or not one is scheduled there."""
        run = self._run
        while True:
            reason = "a callback asked to stop" if self._callbacks.asked_to_stop else run.stopping.reason()
            is_scheduled = self._is_checkpoint_scheduled()
            done = run.history.rows if is_scheduled else run.history.all_rows
            checkpoint_due = (is_scheduled or reason) and not (done and done[-1]["updates"] == run.progress.updates)
            if reason and not checkpoint_due:
                return reason
            self._checkpointer.poll_background()
            self._preemption.exit_if_requested()
            if checkpoint_due:
                self._checkpoint(is_scheduled)
            else:
                self._update()

    def _update(self) -> None:
        run, epoch = self._run, self._run.batch_loader.epoch + 1
        self._aim_progress_bar(epoch)
        if self._profile:
            self._profile.before_update()
        with self._preemption.updating():
            result = run.advance()
        if result.was_cut:
            # A resume from before this update might not run out of memory, and would then take another course.
            with self._clock.phase("saving"):
                self._checkpointer.save_state()
        with self._preemption.interruptible():
            if self._charts:
                self._charts.add_learning_rate(result.learning_rate, run.progress.updates)
            self._monitor.record(result, run.progress.updates, epoch)
            if self._profile:
                self._profile.after_update()

    def _checkpoint(self, is_scheduled: bool, is_repeat: bool = False) -> None:
        """If a signal cuts validation short, nothing has changed and the checkpoint is still due."""
        with self._clock.phase("validating"):
            validated = self._validate()
        if not validated:
            return
        meter, decoded = validated
        row = self._row(meter, decoded)
        if is_repeat:
            row = self._run.history.all_rows[-1] | row
        elif is_scheduled and self._options.checkpoint_each_epoch and row["updates"]:
            with self._preemption.interruptible():
                log_epoch(self._run)
        with self._clock.phase("saving"):
            rolls_back = self._commit(row, decoded, is_scheduled, is_repeat)
        self._report_checkpoint(row)
        if rolls_back:
            self._checkpointer.roll_back()
        self._end_if_unscored(decoded)

    def _validate(self) -> tuple[Meter, Decoded] | None:
        """Returns None if a signal has cut it short."""
        with self._run.step.evaluating(), self._preemption.interruptible():
            self._monitor.report()
            meter = self._validator.loss()
        if meter is None:
            return None
        if self._job.validation:
            self._end_if_diverged(meter)
        if self._has_custom_metrics:
            # Nothing can interrupt a user's metric while it is in a long call to C code.
            self._checkpointer.save_state()
        if not (self._job.decoder or self._job.predictions):
            return meter, Decoded()
        with self._run.step.evaluating(), self._preemption.interruptible():
            decoded = self._validator.decode()
        return (meter, decoded) if decoded else None

    def _commit(self, row: Row, decoded: Decoded, is_scheduled: bool, is_repeat: bool) -> bool:
        """Adds the checkpoint to the history, and saves it. Returns whether to roll back to the best checkpoint."""
        run = self._run
        self._checkpointer.await_background()
        is_preempted = self._preemption.requested()
        with self._preemption.uninterruptible():
            if is_repeat:
                run.history.drop_newest()
            run.history.add(row, is_scheduled)
            is_best = run.monitored.best(run.history.all_rows) == len(run.history.all_rows)
            rolls_back = is_scheduled and self._apply_patience_and_schedule(row, is_best)
            log_checkpoint(run, self._score_names, is_validated=bool(self._job.validation))
            self._monitor.report_usage(row["updates"])
            has_readers = self._callbacks.wants(CheckpointEvent)
            is_awaited = bool(has_readers or is_preempted or decoded.failures or run.stopping.reason())
            self._checkpointer.save_checkpoint(decoded.outputs, is_best, rolls_back, is_awaited)
        return rolls_back

    def _report_checkpoint(self, row: Row) -> None:
        rows, metrics = self._run.history.all_rows, self._reported(row)
        with self._preemption.interruptible():
            report_times(self._clock.lap(), self._workers, self._trackers, row["updates"])
            self._trackers.log(metrics, row["updates"])
            if self._charts:
                self._charts.plot(rows)
        if self._callbacks.wants(CheckpointEvent):
            with self._run.step.evaluating() as model, self._preemption.interruptible():
                self._callbacks.log_metrics(row, len(rows))
                self._callbacks.send(
                    CheckpointEvent,
                    model=model,
                    checkpoint=len(rows),
                    metrics=metrics,
                    params_path=self._folder.path / params_name(len(rows)),
                    is_best=self._run.monitored.best(rows) == len(rows),
                )

    def _reported(self, row: Row) -> dict[str, float]:
        return {key: value for key, value in row.items() if value is not None and key not in self._only_recorded}

    def _finish(self, reason: str, new_updates: int) -> TrainState:
        run, rows = self._run, self._run.history.all_rows
        with self._preemption.finishing():
            self._monitor.reach_target()
            self._monitor.close()
            if self._is_unscored():
                raise RunFailed(
                    f"{self._last_failure}. The run has reached its end, but no checkpoint has {run.monitored.name}, "
                    "so none is known to be the best. They are saved. Fix the cause, and run the same command."
                )
            average = self._average_best() if self._options.average_best else None
            if self._workers.is_rank_zero and self._options.tensorboard_embeddings:
                write_embeddings(self._folder.path, self._job.embeddings, run.progress.updates)
            score = run.monitored.value(average) if average else None
            state = dataclasses.replace(run.outcome(), average_metric=score, new_updates=new_updates)
            log_end(state, reason, run.monitored.name if self._job.validation else None)
            final = self._reported(average or rows[state.best_checkpoint - 1])
            scores = {key: value for key, value in final.items() if key.endswith("-val")}
            self._trackers.log(scores, state.updates, "final")
            name = AVERAGE_NAME if average else params_name(state.best_checkpoint)
            self._callbacks.send(EndEvent, state=state, params_path=self._folder.path / name, metrics=scores)
        return state

    def _average_best(self) -> Row | None:
        """Validates the average of the best checkpoints. Returns its scores if it has become ``params.best``."""
        run, workers, rows, metric = self._run, self._workers, self._run.history.all_rows, self._run.monitored
        # A short run is no reason for a warning, since a preset may have asked for the average.
        count = len(metric.top(rows, self._options.average_best, "best"))
        if count == 1:
            return None
        try:
            self._checkpointer.check_average_is_free()
            paths = workers.broadcast_from_rank_zero(lambda: top_files(self._folder.path, rows, metric, count, "best"))
            weights = workers.rank_zero_only(lambda: average_weights(paths)) or {}
        except UserError as error:
            logger.warning("There is no average. %s", error)
            return None
        with run.step.evaluating(weights):
            meter = self._validator.loss()
            decoded = self._validator.decode() if meter else None
        if meter is None or decoded is None:
            raise Cancelled
        row: Row = {f"{name}-val": value for name, value in (run.means(meter) | decoded.scores).items()}
        is_better = metric.best([*rows, row]) > len(rows)
        self._checkpointer.save_average(weights, is_better)
        logger.info(
            "The average of %s has %s %s, so %s.",
            *(", ".join(path.name for path in paths), metric.name, metric.value(row)),
            "it is now params.best" if is_better else "params.best stays the best checkpoint",
        )
        return row if is_better else None

    def _is_checkpoint_scheduled(self) -> bool:
        run = self._run
        if not run.progress.updates:
            return self._job.start.is_validated_first
        if self._options.checkpoint_each_epoch:
            return run.batch_loader.epochs_done == run.batch_loader.epoch
        return run.progress.updates % self._options.checkpoint_interval == 0

    def _start_reporting(self, cleanup: contextlib.ExitStack) -> None:
        run, workers, update = self._run, self._workers, self._run.progress.updates
        self._trackers = Trackers(self._settings, workers.is_rank_zero)
        # A launch that finds the run finished uses none of its own settings.
        is_over = run.stopping.reason()
        self._trackers.start(self._checkpointer.recorded_arguments if is_over else plain_values(self._settings), update)
        cleanup.push(lambda _, error, __: self._unless_stuck(lambda: self._trackers.end(error)))
        if workers.is_rank_zero:
            self._charts = Charts(self._folder.path, run.monitored, self._score_names)
            cleanup.callback(self._unless_stuck, self._charts.draw)
        keeps_timings = workers.count > 1 and not self._log_options.no_logfile
        self._monitor = Monitor(
            update,
            run.unit,
            self._options.log_interval,
            workers.device,
            shows_bar=workers.is_rank_zero and not self._log_options.quiet,
            trackers=self._trackers,
            timings=self._folder.worker_folder(workers.rank) / "timings.csv" if keeps_timings else None,
            on_report=lambda means: self._callbacks.send(UpdateEvent, metrics=means),
        )
        cleanup.callback(self._unless_stuck, self._monitor.close)
        if self._profiled_updates:
            left = (last := run.last_update()) and last - update
            self._profile = Profile(self._profiled_updates, left, self._clock, self._folder.worker_folder(workers.rank))
            cleanup.callback(self._unless_stuck, self._profile.close)
        if self._charts:
            with self._preemption.interruptible():
                self._charts.plot(run.history.all_rows)

    def _unless_stuck(self, close: Callable[[], None]) -> None:
        with contextlib.suppress(Abandoned), self._preemption.interruptible():
            close()

    def _aim_progress_bar(self, epoch: int) -> None:
        """It aims at the end of the run if the limits tell where that is, and otherwise at the next checkpoint."""
        run, updates = self._run, self._run.progress.updates
        interval = run.checkpoint_interval or self._options.checkpoint_interval
        if last := run.last_update():
            self._monitor.set_target(max(last, updates + 1), f"Epoch {epoch}", is_the_end=True)
        else:
            next_checkpoint = (updates // interval + 1) * interval
            self._monitor.set_target(next_checkpoint, f"Epoch {epoch}, to checkpoint", is_the_end=False)

    def _row(self, meter: Meter, decoded: Decoded) -> Row:
        run, device = self._run, self._workers.device
        run.progress.seconds = self._workers.broadcast(run.elapsed())
        return {
            "updates": run.progress.updates,
            "epoch": run.batch_loader.epoch,
            "learning-rate": run.schedule.rate(run.progress.updates),
            "time-elapsed": run.progress.seconds,
            "max-gpu-memory": cuda.peak_memory(device),
            "converged": False,
            "diverged": False,
            **{f"{name}-train": value for name, value in run.means(run.progress.since_checkpoint).items()},
            **{f"{name}-val": value for name, value in (run.means(meter) | decoded.scores).items()},
        }

    def _apply_patience_and_schedule(self, row: Row, is_best: bool) -> bool:
        """Only scheduled checkpoints count for these. Returns whether to roll back to the best checkpoint."""
        run, updates = self._run, self._run.progress.updates
        run.progress.since_checkpoint = Meter()
        row["converged"] = run.stopping.has_converged()
        score = run.monitored.value(row)
        if score is None or not run.schedule.after_checkpoint(is_best, updates, score):
            return False
        message = f"The learning rate is reduced to {run.schedule.rate(updates + 1):.3g}"
        if run.schedule.rolls_back:
            message += f", and training goes back to checkpoint {run.monitored.best(run.history.rows)}"
        logger.info("%s.", message)
        return run.schedule.rolls_back

    def _end_if_diverged(self, meter: Meter) -> None:
        run, perplexity = self._run, meter.means().get("perplexity")
        if has_diverged(run.history.rows, meter.loss, perplexity, self._job.chance_perplexity):
            row = self._row(meter, Decoded()) | {"diverged": True}
            name = loss_name(row)
            self._checkpointer.record_failure(row)
            raise RunFailed(
                f"Training has diverged: validation {name} is {format_score(row[f'{name}-val'])} at update "
                f"{row['updates']}. These weights are not saved, and earlier checkpoints are kept. {DIVERGENCE_ADVICE}"
            )

    def _is_unscored(self) -> bool:
        """Whether there are checkpoints, and none has the optimized metric."""
        rows = self._run.history.all_rows
        return bool(self._job.validation and rows and not self._run.monitored.scores(rows))

    def _end_if_unscored(self, decoded: Decoded) -> None:
        if not decoded.failures:
            return
        self._last_failure = ". ".join(decoded.failures)
        recent = self._run.history.rows[-MAX_UNSCORED_IN_A_ROW:]
        if self._options.stop_training_on_decoder_failure:
            raise RunFailed(f"{decoded.failures[0]}. The checkpoint is saved, and the same command resumes from it.")
        # Without scores, early stopping would never end the run.
        if len(recent) == MAX_UNSCORED_IN_A_ROW and not self._run.monitored.scores(recent):
            raise RunFailed(
                f"{decoded.failures[0]}. {MAX_UNSCORED_IN_A_ROW} checkpoints in a row lack the optimized metric. "
                "They are saved. Fix the cause, and run the same command to resume."
            )
