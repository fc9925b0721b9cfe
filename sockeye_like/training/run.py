"""From settings to a finished run: workers, the folder, the data, a fresh start or a resume, and the loop."""

import contextlib
import dataclasses
import functools
import logging
import shutil
import socket
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sockeye_like.config.options import plain_values
from sockeye_like.core.callbacks import Hooks, TrainState
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import DataModule, Job, Metric
from sockeye_like.device.meta import needing_weights
from sockeye_like.device.rng import isolated_randomness, reseed
from sockeye_like.process import torchrun
from sockeye_like.process.logs import Logs
from sockeye_like.storage import files, locks
from sockeye_like.storage.migrations import State
from sockeye_like.storage.run_settings import STATE_FOLDER_NAME
from sockeye_like.training.advice import warnings_on_settings
from sockeye_like.training.callbacks import CallbackFailed
from sockeye_like.training.checkpoint.folder import OutputFolder, explaining_write_errors
from sockeye_like.training.checkpoint.store import StateFiles, StateStore
from sockeye_like.training.checkpointer import Checkpointer, restore_base_weights
from sockeye_like.training.distributed import consistency
from sockeye_like.training.distributed.ddp import DataParallel
from sockeye_like.training.distributed.parallelism import Parallelism
from sockeye_like.training.distributed.process_group import global_rank, process_group
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.fitting import fitted
from sockeye_like.training.forecast import Forecast
from sockeye_like.training.loop import Loop
from sockeye_like.training.optim.optimizers import check_muon_matrices, warm_start_state
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.precision import choose_precision, within_range
from sockeye_like.training.precision.modes import Precision
from sockeye_like.training.reporting import summary
from sockeye_like.training.reporting.launches import LaunchRecord, describe_launch
from sockeye_like.training.reporting.trackers.relay import require_trackers
from sockeye_like.training.run_state import RunState
from sockeye_like.training.step import TrainingStep
from sockeye_like.training.supervision.watchdog import Watchdog
from sockeye_like.training.validation import Validator

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

logger = logging.getLogger(__name__)


def run(
    settings: TrainerSettings,
    data: DataModule,
    hooks: Hooks,
    metrics: Sequence[Metric],
    model_files: Sequence[str],
    words: Sequence[str] | None = None,
) -> TrainState:
    """`model_files` are patterns for what tasks put beside the weights, which an overwrite may delete.

    `words` are the arguments as they were given, for the record.
    """
    with contextlib.ExitStack() as stack:
        logs = stack.enter_context(Logs(settings, global_rank()))
        group = stack.enter_context(process_group(settings))
        watchdog = stack.enter_context(Watchdog(group, settings, logs).watching())
        with watchdog.reporting():
            launch = _Launch(settings, data, hooks, metrics, group.workers, logs, watchdog, stack)
            outcome = launch.train(model_files, words)
            # Whoever left before the others would no longer notice if one of them froze.
            group.workers.gather(None)
    # Only now: on any other error the workers are cut off from each other, and could not train again together.
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def choose_parallelism(settings: TrainerSettings, workers: Workers) -> Parallelism:
    if not _is_sharded(settings, workers):
        return DataParallel(workers, settings.execution.gradient_compression)
    from sockeye_like.training.distributed.fsdp import FullySharded
    from sockeye_like.training.distributed.shards import require_safetensors

    workers.on_all_ranks(require_safetensors)
    return FullySharded(workers, settings.execution)


def open_state_store(model_folder: Path, workers: Workers, mesh: "DeviceMesh | None" = None) -> StateStore:
    return StateFiles(model_folder / STATE_FOLDER_NAME, workers, mesh)


@dataclasses.dataclass
class _Launch:
    """The phases of one launch. Every worker goes through all of them, and `stack` holds what they have opened."""

    settings: TrainerSettings
    data: DataModule
    hooks: Hooks
    metrics: Sequence[Metric]
    workers: Workers
    logs: Logs
    watchdog: Watchdog
    stack: contextlib.ExitStack

    def train(self, model_files: Sequence[str], words: Sequence[str] | None) -> TrainState | BaseException:
        """Returns the exception of a callback that has ended the run."""
        self.workers.rank_zero_only(lambda: require_trackers(self.settings.checkpoints.tracker))
        precision, parallelism = self._set_up_execution()
        output, workers = Path(self.settings.output), self.workers
        folder = OutputFolder(output, open_state_store(output, workers, parallelism.mesh), model_files)
        overwrite = self._should_overwrite(output)
        sign = workers.rank_zero_only(lambda: self._lock(folder, overwrite))
        inputs = workers.on_all_ranks(self.data.identify)
        facts = {"precision": precision.description, "higher_is_better": str(self._higher_is_better)}
        consistency.check_workers_agree(self.settings, inputs | facts, workers)
        state = self._state_to_resume(folder, overwrite, inputs)

        # All that can be refused without reading the data has been, so from here on files may change.
        record = None
        if not self.settings.dry_run:
            self._take_folder(folder, overwrite, sign)
            record = self._record_launch(output, words, state)
        self._start_log(folder)
        job, scratch = self._open_job(folder)
        self.settings = fitted(self.settings, job, state, workers.count)
        run = self._build_run(job, precision, parallelism, state)
        if self.settings.dry_run:
            return self._dry_run(job, run, state, scratch)

        for line in summary.plan(job, run, self.settings, workers):
            logger.info("%s", line)
        self._warn_of_settings(job, run)
        header = consistency.state_header(self.settings, inputs, workers)
        checkpointer = Checkpointer(folder, job, run, self.settings, header, record, workers, self.watchdog.stop)
        if state:
            checkpointer.resume(state)
            summary.log_resume(state, run, self.settings, workers)
        else:
            checkpointer.begin()
        del state
        try:
            return Loop(job, run, checkpointer, self.settings, self.hooks, self.metrics, workers, self.watchdog).fit()
        except CallbackFailed as failure:
            if record:
                record.has_failed = True
            return failure.error

    @property
    def _higher_is_better(self) -> bool:
        return self.settings.directions(self.metrics)[self.settings.stopping.optimized_metric]

    def _set_up_execution(self) -> tuple[Precision, Parallelism]:
        settings, workers, is_sharded = self.settings, self.workers, _is_sharded(self.settings, self.workers)
        self.stack.enter_context(isolated_randomness(workers.device, settings.execution.deterministic))
        precision = workers.on_all_ranks(lambda: choose_precision(settings.precision, workers.device, is_sharded))
        if workers.control is None and (flags := settings.changed("gradient_compression", "parallel", "hybrid_shard")):
            logger.info("%s: no effect without torchrun.", ", ".join(flags))
        if any(workers.gather(is_sharded)):
            # With other flags, the workers would wait for each other in different collectives.
            consistency.check_workers_agree(settings, {}, workers)
        parallelism = choose_parallelism(settings, workers)
        self.stack.enter_context(needing_weights(workers.is_rank_zero or not is_sharded))
        return precision, parallelism

    def _should_overwrite(self, output: Path) -> bool:
        if any(self.workers.gather(self.settings.overwrite_output and torchrun.is_restart(output))):
            logger.info("This is a restart by torchrun or Slurm, so --overwrite-output wipes nothing.")
            return False
        return self.settings.overwrite_output

    def _lock(self, folder: OutputFolder, overwrite: bool) -> Callable[[], bytes] | None:
        """Returns the function that signs the folder. A dry run only checks the folder."""
        folder.check(overwrite, self.data.paths)
        refusal = f"Another run is using {folder.path}. Wait for it, stop it, or choose another --output."
        return None if self.settings.dry_run else self.stack.enter_context(locks.writing(folder.path, refusal))

    def _state_to_resume(self, folder: OutputFolder, overwrite: bool, inputs: dict[str, str]) -> State | None:
        state = None if overwrite else folder.states.load()
        if state:
            given = state, self.settings, inputs, self._higher_is_better
            self.workers.on_all_ranks(functools.partial(consistency.check_resumable, *given))
        elif _is_sharded(self.settings, self.workers) and plain_values(self.settings).get("keep_optimizer_state"):
            raise UserError("--parallel fsdp cannot use --keep-optimizer-state. Leave one of them out.")
        return state

    def _take_folder(self, folder: OutputFolder, overwrite: bool, sign: Callable[[], bytes] | None) -> None:
        workers = self.workers
        signature = workers.broadcast_from_rank_zero(lambda: sign() if sign else b"")
        with explaining_write_errors(folder.path):
            workers.rank_zero_only(folder.wipe if overwrite else lambda: folder.state_folder.mkdir(exist_ok=True))
            attempts = workers.gather(torchrun.current_attempt() if self.settings.overwrite_output else None)
            workers.rank_zero_only(lambda: torchrun.record_attempts(folder.path, attempts))
            consistency.check_shared_folder(folder.state_folder, workers)
        self.stack.enter_context(files.owning(folder.path, signature))

    def _record_launch(self, output: Path, words: Sequence[str] | None, state: State | None) -> LaunchRecord | None:
        """Only rank zero gets a record."""
        facts = describe_launch(self.settings, words, self.workers)
        update = state["progress"]["updates"] if state else 0
        begin = explaining_write_errors(output)(lambda: LaunchRecord(output, facts, update))
        if record := self.workers.rank_zero_only(begin):
            self.stack.enter_context(record.noting_the_end())
        return record

    def _start_log(self, folder: OutputFolder) -> None:
        keeps_log = not (self.settings.dry_run or self.settings.log.no_logfile)
        with explaining_write_errors(folder.path):
            self.logs.write_to(folder.worker_folder(self.workers.rank) / "log" if keeps_log else None)
        self.watchdog.rank_zero_log = folder.path / "log" if keeps_log else None

    def _open_job(self, folder: OutputFolder) -> tuple[Job, Path]:
        """Returns the job, and the folder of its encoded data."""
        workers = self.workers
        scratch, prepares = (
            self._temporary_scratch() if self.settings.dry_run else (folder.scratch, workers.is_rank_zero)
        )
        prepare = explaining_write_errors(scratch)(self.data.prepare)
        with self.watchdog.stop.interruptible():
            workers.on_all_ranks(lambda: prepare(scratch) if prepares else None)
        reseed(workers.device, self.settings.seed, "first weights")
        job = workers.on_all_ranks(lambda: self.stack.enter_context(self.data.open(scratch)))
        for warning in job.warnings:
            logger.warning("%s", warning)
        return job, scratch

    def _temporary_scratch(self) -> tuple[Path, bool]:
        """A temporary folder on each machine, and whether this worker is the one to fill it."""
        workers, path = self.workers, ""
        hosts = workers.gather(socket.gethostname())
        owner = hosts.index(hosts[workers.rank])
        if owner == workers.rank:
            path = tempfile.mkdtemp(prefix="sockeye-like-")
            self.stack.callback(shutil.rmtree, path, ignore_errors=True)
        return Path(workers.gather(path)[owner]), owner == workers.rank

    def _build_run(self, job: Job, precision: Precision, parallelism: Parallelism, state: State | None) -> RunState:
        settings, workers = self.settings, self.workers
        if state and job.start.base_weights:
            workers.on_all_ranks(lambda: restore_base_weights(job.start.base_weights, Path(settings.output)))
        precision = within_range(precision, settings.precision, job)
        step = self.stack.enter_context(TrainingStep(job, settings, precision, parallelism, workers, state))
        run = RunState(job, step, settings, self.metrics, workers.count)
        if state:
            run.load_state_dict(state)
        elif job.start.optimizer_from:
            self._warm_start(step, job, job.start.optimizer_from)
        workers.on_all_ranks(run.check_schedule_lasts)
        if settings.dry_run or not run.stopping.reason():
            step.fit()
        return run

    def _warn_of_settings(self, job: Job, run: RunState) -> None:
        for warning in warnings_on_settings(job, run, self.settings):
            logger.warning("%s", warning)

    def _dry_run(self, job: Job, run: RunState, state: State | None, scratch: Path) -> TrainState:
        settings, workers, outcome = self.settings, self.workers, run.outcome()
        plan, verdict = summary.plan(job, run, settings, workers), summary.verdict(run, state, settings, workers)
        self._warn_of_settings(job, run)
        validator = Validator(job, run.step, self.metrics, workers, self.watchdog.stop)
        forecast = Forecast(job, run, settings, validator, workers, scratch).lines()
        if workers.is_rank_zero:
            print(*plan, *forecast, *verdict, "The dry run passed, and nothing was kept.", sep="\n", flush=True)
        return outcome

    def _warm_start(self, step: TrainingStep, job: Job, folder: Path) -> None:
        """Loads the optimizer state of the run in `folder`, from its best checkpoint if it has kept that."""
        workers, arguments = self.workers, plain_values(self.settings)
        states = open_state_store(folder, workers)
        parent = states.load()
        if parent and parent["best"] and parent["best"]["has_moments"]:
            del parent["learner"], parent["validated"]
            parent["learner"] = states.load_best()
        optimizer_state = workers.on_all_ranks(lambda: warm_start_state(step.optimizer, parent, folder, arguments))
        if parent and step.muon_matrices is not None:
            workers.on_all_ranks(lambda: check_muon_matrices(job.task.model, step.muon_matrices or [], parent))
        step.parallelism.load_optimizer_state(step.optimizer, optimizer_state)


def _is_sharded(settings: TrainerSettings, workers: Workers) -> bool:
    return settings.execution.parallel == "fsdp" and workers.control is not None
