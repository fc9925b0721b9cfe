"""The training loop. Every worker runs it, and all take the same branches."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from torch import nn

from sockeye_like.core.callbacks import CheckpointEvent, Hooks, TrainState, UpdateEvent
from sockeye_like.core.errors import Interrupted, RunFailed
from sockeye_like.core.protocols import Job
from sockeye_like.device import cuda
from sockeye_like.storage.model_dir import params_name
from sockeye_like.training.checkpoint.averaging import try_average
from sockeye_like.training.checkpoint.checkpointer import Checkpointer
from sockeye_like.training.checkpoint.history import Row, loss_name
from sockeye_like.training.distributed.workers import Workers, is_lost_contact
from sockeye_like.training.early_stopping import DIVERGENCE_ADVICE, has_diverged
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.progress import Meter
from sockeye_like.training.reporting.charts import Charts
from sockeye_like.training.reporting.monitor import Monitor
from sockeye_like.training.reporting.summary import format_score, log_checkpoint, log_epoch
from sockeye_like.training.run_state import RunState
from sockeye_like.training.supervision.signals import Abandoned, Cancelled, Rewind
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
        workers: Workers,
        watchdog: Watchdog,
    ) -> None:
        self._job = job
        self._run = run
        self._checkpointer = checkpointer
        self._folder = checkpointer.folder
        self._options = settings.checkpoints
        self._log_options = settings.log
        self._overwrites_output = settings.overwrite_output
        self._hooks = hooks
        self._has_checkpoint_hooks = workers.broadcast(
            any(hook is not None for hook in (hooks.metrics_logger, hooks.checkpoint_callback, *hooks.callbacks))
        )
        self._workers = workers
        self._watchdog = watchdog
        self._signal = watchdog.stop
        watchdog.can_save_alone = run.step.parallelism.is_replicated
        self._rewind = Rewind(job.task.model, run.batch_loader)
        self._is_in_update = False
        run.step.before_optimizer_step = self._signal.begin_change
        self._validator = Validator(job, hooks.metrics, workers, self._signal, run.step.parallelism.is_replicated)
        #: The decoder's scores that are worth showing, and the user's
        self._score_names = [*(job.decoder.shown if job.decoder else ()), *(metric.name for metric in hooks.metrics)]
        self._charts: Charts | None = None
        self._asked_to_stop = False

    def fit(self) -> TrainState:
        run = self._run
        self._started = time.monotonic() - run.progress.seconds
        first_update = run.progress.updates
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._signal.listening())
            stack.push(self._await_background)
            try:
                self._start_reporting(stack)
                reason = self._train_until_stopped()
                average_metric = self._finish()
            except (Abandoned, Exception) as error:
                self._save_if_broken_off(error)
                raise
        new_updates = run.progress.updates - first_update
        outcome = dataclasses.replace(run.outcome(), average_metric=average_metric, new_updates=new_updates)
        best = f"The best checkpoint is {outcome.best_checkpoint}, with {run.criterion.name}"
        logger.info(
            "%s at update %d: %s. %s.",
            "Training has ended" if outcome.trained else "Nothing is left to train",
            *(outcome.updates, reason),
            f"{best} {format_score(outcome.best_metric)}"
            if self._job.validation
            else "The result is the last checkpoint",
        )
        return outcome

    def _start_reporting(self, stack: contextlib.ExitStack) -> None:
        run, workers, update = self._run, self._workers, self._run.progress.updates
        if workers.is_primary:
            self._charts = Charts(self._folder.path, run.criterion, self._score_names, update + 1)
            stack.callback(self._unless_stuck, self._charts.close)
        keeps_timings = workers.count > 1 and not self._log_options.no_logfile
        self._monitor = Monitor(
            update,
            run.unit,
            self._options.log_interval,
            workers.device,
            shows_bar=workers.is_primary and not self._log_options.quiet,
            charts=self._charts,
            timings=self._folder.worker_folder(workers.rank) / "timings.csv" if keeps_timings else None,
            on_report=self._call_update_hooks,
        )
        stack.callback(self._unless_stuck, self._monitor.close)
        if self._charts:
            with self._signal.interruptible():
                self._charts.plot(run.history.all_rows)

    def _unless_stuck(self, close: Callable[[], None]) -> None:
        with contextlib.suppress(Abandoned), self._signal.interruptible():
            close()

    def _train_until_stopped(self) -> str:
        """Returns the reason for stopping. A run ends with a checkpoint, whether or not one is scheduled there."""
        run = self._run
        while True:
            reason = "a callback asked to stop" if self._asked_to_stop else run.stopping.reason()
            is_scheduled = self._is_checkpoint_scheduled()
            done = run.history.rows if is_scheduled else run.history.all_rows
            checkpoint_due = (is_scheduled or reason) and not (done and done[-1]["updates"] == run.progress.updates)
            if reason and not checkpoint_due:
                return reason
            self._checkpointer.background.finish_if_done()
            if signal_number := self._agreed_signal():
                self._save_and_exit(signal_number)
            if checkpoint_due:
                self._checkpoint(is_scheduled)
            else:
                self._update()

    def _is_checkpoint_scheduled(self) -> bool:
        run = self._run
        if not run.progress.updates:
            return self._job.start.is_validated_first
        if self._options.checkpoint_each_epoch:
            return run.batch_loader.epochs_done == run.batch_loader.epoch
        return run.progress.updates % self._options.checkpoint_interval == 0

    def _update(self) -> None:
        run, updates, epoch = self._run, self._run.progress.updates, self._run.batch_loader.epoch + 1
        goes_by_epochs = self._options.checkpoint_each_epoch and run.updates_in_epoch
        interval = run.updates_in_epoch if goes_by_epochs else self._options.checkpoint_interval
        if last := run.stopping.last_update(run.updates_in_epoch, interval):
            self._monitor.set_goal(max(last, updates + 1), f"Epoch {epoch}", is_the_end=True)
        else:
            self._monitor.set_goal(
                (updates // interval + 1) * interval, f"Epoch {epoch}, to checkpoint", is_the_end=False
            )
        self._rewind.mark()
        self._is_in_update = True
        with self._signal.interruptible():
            result = run.advance()
        self._is_in_update, self._signal.is_whole = False, True
        with self._signal.interruptible():
            self._monitor.record(result, run.progress.updates, epoch)

    def _finish(self) -> float | None:
        """Returns the score of the average, if that has become the best model."""
        run, count = self._run, self._options.average_best
        # A run ends with a checkpoint, and the model may now hold other weights.
        self._signal.is_saved = True
        try:
            with self._signal.interruptible():
                self._monitor.reach_goal()
                self._monitor.close()
                score = try_average(count, run, self._validator, self._checkpointer, self._workers) if count else None
                if self._charts and self._options.tensorboard_embeddings:
                    self._charts.add_embeddings(self._job.embeddings, run.progress.updates)
        except Cancelled:
            self._save_and_exit(self._agreed_signal())
        return score

    def _agreed_signal(self) -> int:
        return int(self._workers.gather_numbers([self._signal.number]).max())

    def _save_state(self) -> None:
        if not self._signal.is_saved:
            with self._signal.saving():
                self._run.progress.seconds = time.monotonic() - self._started
                self._checkpointer.save_state()
                self._signal.is_saved = True

    def _await_background(self, _: object, ending: BaseException | None, __: object) -> None:
        """An error that ends the run must not cost it the checkpoint before."""
        with self._signal.saving():
            if (failure := self._checkpointer.background.wait()) and failure is not ending:
                logger.error("The last checkpoint may not be saved. %s", failure)

    def _save_and_exit(self, signal_number: int) -> NoReturn:
        self._save_state()
        raise Interrupted(signal_number, self._how_to_resume())

    def _save_if_broken_off(self, error: BaseException) -> None:
        """The workers are out of step, so the primary saves alone. Returns if it cannot, or after other errors."""
        stop = self._signal
        if not (isinstance(error, Abandoned) or is_lost_contact(error)):
            # A signal to the whole process group may have ended a loader process that was only just starting.
            if not (stop.number and self._is_in_update and stop.is_whole and self._workers.is_primary):
                return
            logger.warning("The update failed after the stop signal, and is undone: %r", error)
        can_save = stop.is_whole and self._run.step.parallelism.is_replicated
        if self._workers.is_primary and (stop.is_saved or can_save):
            self._watchdog.note_cause(error)
            self._workers.carry_on_alone()
            if self._is_in_update:
                self._rewind.go_back()
            self._save_state()
            raise self._watchdog.explain(self._how_to_resume()) from None

    def _how_to_resume(self) -> str:
        command = "the same command without --overwrite-output" if self._overwrites_output else "the same command"
        return f"The run is saved at update {self._run.progress.updates}. To resume, run {command}."

    def _validate(self) -> tuple[Meter, Decoded] | None:
        with self._run.step.evaluating(), self._signal.interruptible():
            self._monitor.report()
            meter = self._validator.loss()
        if meter is None:
            return None
        if self._job.validation:
            self._end_if_diverged(meter)
        if self._hooks.metrics:
            # Nothing can interrupt a user's metric while it is in a long call to C code.
            self._save_state()
        if not (self._job.decoder or self._job.predictions):
            return meter, Decoded()
        with self._run.step.evaluating(), self._signal.interruptible():
            decoded = self._validator.decode()
        return (meter, decoded) if decoded else None

    def _checkpoint(self, is_scheduled: bool) -> None:
        """If a signal cuts it short, nothing has changed and it is still due."""
        run, stop = self._run, self._signal
        if not (validated := self._validate()):
            return
        meter, decoded = validated
        row = self._row(meter, decoded)
        if is_scheduled and self._options.checkpoint_each_epoch and run.progress.updates:
            with stop.interruptible():
                log_epoch(run)
        with stop.saving():
            self._checkpointer.background.finish()
        has_signal = self._agreed_signal()
        stop.begin_change()
        run.history.add(row, is_scheduled)
        number = len(run.history.all_rows)
        is_best = run.criterion.best(run.history.all_rows) == number
        rolls_back = is_scheduled and self._apply_patience_and_schedule(row, is_best)
        log_checkpoint(run, self._score_names, is_validated=bool(self._job.validation))
        self._monitor.report_usage(row["updates"])
        is_awaited = bool(self._has_checkpoint_hooks or has_signal or decoded.failures or run.stopping.reason())
        with stop.saving():
            stop.is_saved = self._checkpointer.save_checkpoint(decoded.outputs, is_best, rolls_back, is_awaited)
        stop.is_whole = True
        if self._charts:
            with stop.interruptible():
                self._charts.add_scalars(row, row["updates"])
                self._charts.plot(run.history.all_rows)
        if self._has_checkpoint_hooks:
            with run.step.evaluating() as model, stop.interruptible():
                self._asked_to_stop = self._workers.broadcast_from_rank_zero(
                    lambda: self._call_hooks(model, number, row)
                )
        if rolls_back:
            self._checkpointer.roll_back()
        self._end_if_unscored(decoded)

    def _row(self, meter: Meter, decoded: Decoded) -> Row:
        run, device = self._run, self._workers.device
        run.progress.seconds = self._workers.broadcast(time.monotonic() - self._started)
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
        score = run.criterion.value(row)
        if score is None or not run.schedule.after_checkpoint(is_best, updates, score):
            return False
        message = f"The learning rate is reduced to {run.schedule.rate(updates + 1):.3g}"
        if run.schedule.rolls_back:
            message += f", and training goes back to checkpoint {run.criterion.best(run.history.rows)}"
        logger.info("%s.", message)
        return run.schedule.rolls_back

    def _call_hooks(self, model: nn.Module, checkpoint: int, row: Row) -> bool:
        """Returns whether a callback asked to stop."""
        metrics = {key: value for key, value in row.items() if value is not None}
        requests: list[bool] = []
        event = CheckpointEvent(
            model=model,
            checkpoint=checkpoint,
            update=row["updates"],
            metrics=dict(metrics),
            params_path=self._folder.path / params_name(checkpoint),
            stop=lambda: requests.append(True),
        )
        _call_hook(self._hooks.metrics_logger, metrics, checkpoint)
        _call_hook(self._hooks.checkpoint_callback, checkpoint)
        for callback in self._hooks.callbacks:
            _call_hook(callback, event)
        return bool(requests)

    def _call_update_hooks(self, event: UpdateEvent) -> None:
        if self._workers.is_primary:
            for callback in self._hooks.update_callbacks:
                _call_hook(callback, event)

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

    def _end_if_unscored(self, decoded: Decoded) -> None:
        if not decoded.failures:
            return
        recent = self._run.history.rows[-MAX_UNSCORED_IN_A_ROW:]
        if self._options.stop_training_on_decoder_failure:
            raise RunFailed(f"{decoded.failures[0]}. The checkpoint is saved, and the same command resumes from it.")
        # Without scores, early stopping would never end the run.
        if len(recent) == MAX_UNSCORED_IN_A_ROW and not self._run.criterion.merits(recent):
            raise RunFailed(
                f"{decoded.failures[0]}. {MAX_UNSCORED_IN_A_ROW} checkpoints in a row lack the optimized metric. "
                "They are saved. Fix the cause, and run the same command to resume."
            )


def _call_hook(hook: Callable[..., object] | None, *arguments: object) -> None:
    try:
        if hook is not None:
            hook(*arguments)
    except Exception:
        logger.exception("The hook %s failed. Training continues.", getattr(hook, "__name__", type(hook).__name__))
