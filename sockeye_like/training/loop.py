"""The training loop. Every worker runs it and takes the same turns; only the primary writes."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from sockeye_like.config.training import TrainerSettings
from sockeye_like.core.callbacks import Hooks, TrainState
from sockeye_like.core.errors import Interrupted, RunFailed
from sockeye_like.core.protocols import Job
from sockeye_like.training.calling_hooks import call_hooks
from sockeye_like.training.checkpoint.checkpoints import Checkpoints
from sockeye_like.training.checkpoint.final_average import try_average
from sockeye_like.training.checkpoint.folder import OutputFolder
from sockeye_like.training.checkpoint.history import Row, loss_name
from sockeye_like.training.checkpoint.publishing import Publisher
from sockeye_like.training.checkpoint.states import State
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.early_stopping import has_diverged
from sockeye_like.training.reporting.charts import Charts
from sockeye_like.training.reporting.monitor import Monitor
from sockeye_like.training.reporting.usage import Usage
from sockeye_like.training.run_state import RunState
from sockeye_like.training.signals import Cancelled, StopSignal
from sockeye_like.training.tally import Tally
from sockeye_like.training.validation import Decoded, Validator

logger = logging.getLogger(__name__)

MAX_UNSCORED_IN_A_ROW = 10


class Loop:
    def __init__(
        self,
        job: Job,
        run: RunState,
        options: TrainerSettings,
        hooks: Hooks,
        workers: Workers,
        folder: OutputFolder,
        header: Mapping[str, Any],
    ) -> None:
        self._job = job
        self._run = run
        self._options = options
        self._hooks = hooks
        self._workers = workers
        self._folder = folder
        self._signal = StopSignal()
        self._validator = Validator(job, hooks.metrics, workers, self._signal)
        publisher = Publisher(folder.path, options, run.criterion, run.cache_criterion)
        self._checkpoints = Checkpoints(folder, publisher, run.history, header)
        self._charts: Charts | None = None
        self._usage = Usage(workers.device)
        self._asked_to_stop = False

    def begin(self) -> None:
        self._workers.on_primary(lambda: self._checkpoints.begin(self._job, self._run.learner.weights()))

    def resume(self, state: State) -> None:
        """Only the primary needs the best and the validated weights in `state`."""
        self._run.load_state_dict(state)
        rows = self._run.history.rows
        if rows and rows[-1]["updates"] == self._run.progress.updates:
            # Patience may have been changed.
            rows[-1]["converged"] = self._run.stopping.has_converged()
        self._workers.on_primary(lambda: self._checkpoints.resume(self._job, state))

    def fit(self) -> TrainState:
        run, workers, options = self._run, self._workers, self._options
        self._started = time.monotonic() - run.progress.seconds
        first_update = run.progress.updates
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._signal.listening())
            if workers.is_primary:
                self._charts = Charts(self._folder.path, run.criterion, self._score_names(), first_update + 1)
                stack.callback(self._charts.close)
                self._charts.show(run.history.all_rows)
            keeps_timings = workers.count > 1 and not options.log.no_logfile
            timings = self._folder.worker_folder(workers.rank) / "timings.csv" if keeps_timings else None
            shows_bar = workers.is_primary and not options.log.quiet
            self._monitor = Monitor(
                first_update, run.unit, options.checkpoints.log_interval, shows_bar, self._charts, timings
            )
            stack.callback(self._monitor.close)
            reason = self._loop()
            average_metric = self._average() if options.checkpoints.average_best else None
            if self._charts and options.checkpoints.tensorboard_embeddings:
                self._charts.add_embeddings(self._job.embeddings, run.progress.updates)
        outcome = dataclasses.replace(run.outcome(), average_metric=average_metric)
        logger.info(
            "%s at update %d: %s. The best checkpoint is %d, with %s %s.",
            "Training has ended" if outcome.updates > first_update else "Nothing is left to train",
            *(outcome.updates, reason, outcome.best_checkpoint, run.criterion.name, _shown(outcome.best_metric)),
        )
        return outcome

    def _loop(self) -> str:
        run = self._run
        while True:
            updates = run.progress.updates
            reason = "a callback asked to stop" if self._asked_to_stop else run.stopping.reason()
            on_beat = self._is_on_beat() if updates else self._job.start.is_validated_first
            done = run.history.rows if on_beat else run.history.all_rows
            checkpoint_due = (on_beat or reason) and not (done and done[-1]["updates"] == updates)
            if reason and not checkpoint_due:
                return reason
            if signal_number := self._agreed_signal():
                self._pause(signal_number)
            if checkpoint_due:
                self._checkpoint(on_beat)
            else:
                self._update()

    def _is_on_beat(self) -> bool:
        if self._options.checkpoints.checkpoint_each_epoch:
            return self._run.feed.epochs_done == self._run.feed.epoch
        return self._run.progress.updates % self._options.checkpoints.checkpoint_interval == 0

    def _update(self) -> None:
        run, interval = self._run, self._options.checkpoints.checkpoint_interval
        epoch = run.feed.epoch + 1
        if self._options.checkpoints.checkpoint_each_epoch:
            interval = math.ceil(run.feed.batches_in_epoch / run.batches_per_update)
        if last := run.stopping.last_update(run.batches_per_update):
            self._monitor.head_for(max(last, run.progress.updates + 1), f"Epoch {epoch}")
        else:
            self._monitor.head_for((run.progress.updates // interval + 1) * interval, f"Epoch {epoch}, to checkpoint")
        self._monitor.record(run.advance(), run.progress.updates, epoch)

    def _average(self) -> float | None:
        self._monitor.close()
        try:
            return try_average(
                self._options.checkpoints.average_best, self._run, self._validator, self._checkpoints, self._workers
            )
        except Cancelled:
            self._pause(self._agreed_signal())

    def _agreed_signal(self) -> int:
        return int(self._workers.gather_numbers([self._signal.number]).max())

    def _pause(self, signal_number: int) -> NoReturn:
        """Save without a checkpoint, so that patience and schedules never learn of it."""
        run = self._run
        run.progress.seconds = time.monotonic() - self._started
        self._workers.on_primary(
            lambda: self._checkpoints.save(run.state_dict(run.learner.state_dict()), None, None, False)
        )
        command = "the same command" + " without --overwrite-output" * self._options.overwrite_output
        raise Interrupted(signal_number, f"The run is saved at update {run.progress.updates}. To go on, run {command}.")

    def _checkpoint(self, on_beat: bool) -> None:
        """If a signal cuts it short, nothing has changed and it is still due."""
        run, workers = self._run, self._workers
        self._monitor.report()
        with run.learner.evaluating():
            tally = self._validator.loss()
            if tally is not None:
                self._end_if_diverged(tally)
            if tally is None or (decoded := self._validator.decode()) is None:
                return
        row = self._row(tally, decoded)
        if on_beat and self._options.checkpoints.checkpoint_each_epoch and run.progress.updates:
            means = run.progress.since_checkpoint.means(with_loss=True)
            logger.info(
                "Epoch %d: %s.", run.feed.epoch, ", ".join(f"{key} {_shown(one)}" for key, one in means.items())
            )
        run.history.add(row, on_beat)
        number = len(run.history.all_rows)
        is_best = run.criterion.best(run.history.all_rows) == number
        rolls_back = on_beat and self._draw_conclusions(row, is_best)
        self._log(number, row, is_best)
        workers.on_primary(lambda: self._save(decoded, is_best, on_beat, rolls_back))
        with run.learner.evaluating() as model:
            self._asked_to_stop = workers.on_primary(
                lambda: call_hooks(self._hooks, model, number, row, self._folder.path)
            )
        if rolls_back:
            run.learner.load_state_dict(workers.share(self._checkpoints.best or {}))
        self._end_if_unscored(decoded)

    def _row(self, tally: Tally, decoded: Decoded) -> Row:
        run, device = self._run, self._workers.device
        run.progress.seconds = self._workers.share(time.monotonic() - self._started)
        return {
            "updates": run.progress.updates,
            "epoch": run.feed.epoch,
            "learning-rate": run.schedule.rate(run.progress.updates),
            "time-elapsed": run.progress.seconds,
            "max-gpu-memory": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0,
            "converged": False,
            "diverged": False,
            **{f"{name}-train": value for name, value in run.means(run.progress.since_checkpoint).items()},
            **{f"{name}-val": value for name, value in (run.means(tally) | decoded.scores).items()},
        }

    def _draw_conclusions(self, row: Row, is_best: bool) -> bool:
        """What only a checkpoint on the beat does. Returns whether to go back to the best one."""
        run, updates = self._run, self._run.progress.updates
        run.progress.since_checkpoint = Tally()
        row["converged"] = run.stopping.has_converged()
        score = run.criterion.value(row)
        if score is None or not run.schedule.observe(is_best, updates, score):
            return False
        back = f", and training goes back to checkpoint {run.criterion.best(run.history.rows)}"
        logger.info("The rate is cut to %.3g%s.", run.schedule.rate(updates + 1), back * run.schedule.rolls_back)
        return run.schedule.rolls_back

    def _save(self, decoded: Decoded, is_best: bool, on_beat: bool, rolls_back: bool) -> None:
        run, checkpoints = self._run, self._checkpoints
        current = run.learner.state_dict()
        if is_best and on_beat:
            kept = current if run.schedule.rolls_back else {"weights": current["weights"]}
            checkpoints.best = {"checkpoint": len(run.history.rows), **kept}
        goes_on_from = checkpoints.best if rolls_back and checkpoints.best else current
        checkpoints.save(run.state_dict(goes_on_from), current["weights"], decoded.outputs, is_best)
        if self._charts:
            self._charts.add_scalars(run.history.all_rows[-1], run.progress.updates)
            self._charts.show(run.history.all_rows)

    def _score_names(self) -> list[str]:
        """The decoder's scores that are worth showing, and the user's."""
        return [*(self._job.decoder.shown if self._job.decoder else ()), *(one.name for one in self._hooks.metrics)]

    def _log(self, number: int, row: Row, is_best: bool) -> None:
        run = self._run
        names = [loss_name(row), *self._score_names(), run.criterion.name]
        keys = [key for key in dict.fromkeys([f"{names[0]}-train", *(f"{name}-val" for name in names)]) if key in row]
        verdict = "the best so far" if is_best else f"the best is {run.criterion.best(run.history.all_rows)}"
        scores = ", ".join(f"{key} {_shown(row[key])}" for key in keys)
        logger.info("Checkpoint %d at update %d: %s; %s.", number, row["updates"], scores, verdict)
        usage = self._usage.measure()
        logger.info("  Use: %s.", ", ".join(f"{name} {value:.0f}" for name, value in usage.items()))
        if self._charts:
            self._charts.add_scalars({f"use/{name}": value for name, value in usage.items()}, row["updates"])

    def _end_if_diverged(self, tally: Tally) -> None:
        run, perplexity = self._run, tally.means().get("perplexity")
        if has_diverged(run.history.rows, tally.loss, perplexity, self._job.chance_perplexity):
            row = self._row(tally, Decoded()) | {"diverged": True}
            name = loss_name(row)
            self._workers.on_primary(lambda: self._checkpoints.record_failure(row))
            raise RunFailed(
                f"Training has diverged: validation {name} is {_shown(row[f'{name}-val'])} at update {row['updates']}. "
                "These weights are not saved, and earlier checkpoints are kept. "
                "Start again with a lower rate, a longer warm-up or gradient clipping."
            )

    def _end_if_unscored(self, decoded: Decoded) -> None:
        if not decoded.failures:
            return
        recent = self._run.history.rows[-MAX_UNSCORED_IN_A_ROW:]
        if self._options.checkpoints.stop_training_on_decoder_failure:
            raise RunFailed(f"{decoded.failures[0]}. The checkpoint is saved, and the same command goes on from it.")
        # Without scores, patience would never end the run.
        if len(recent) == MAX_UNSCORED_IN_A_ROW and not self._run.criterion.merits(recent):
            raise RunFailed(
                f"{decoded.failures[0]}. {MAX_UNSCORED_IN_A_ROW} checkpoints in a row lack the optimised metric. "
                "They are saved; mend the cause, and the same command goes on."
            )


def _shown(value: float | None) -> str:
    return "missing" if value is None else f"{value:.4g}"
