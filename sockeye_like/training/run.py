"""From settings to a finished run: workers, the folder, the data, a fresh start or a resume, and the loop."""

import contextlib
import dataclasses
import functools
import logging
import math
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sockeye_like.config.options import Origin, Source, plain_values
from sockeye_like.core.callbacks import Hooks, TrainState
from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.core.protocols import DataModule, Job
from sockeye_like.device.meta import needing_weights
from sockeye_like.device.rng import isolated_randomness, reseed
from sockeye_like.process import torchrun as launcher
from sockeye_like.process.logs import Logs
from sockeye_like.storage import files as ownership
from sockeye_like.storage import locks
from sockeye_like.storage.run_settings import STATE_FOLDER_NAME
from sockeye_like.training.checkpoint import base_weights
from sockeye_like.training.checkpoint.checkpointer import Checkpointer
from sockeye_like.training.checkpoint.folder import OutputFolder
from sockeye_like.training.checkpoint.store import State, StateFiles, StateStore
from sockeye_like.training.distributed import consistency
from sockeye_like.training.distributed.ddp import DataParallel
from sockeye_like.training.distributed.parallelism import Parallelism
from sockeye_like.training.distributed.process_group import own_rank, process_group
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.loop import Loop
from sockeye_like.training.optim.optimizers import check_muon_matrices, warm_start_state
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.precision import choose_precision, within_range
from sockeye_like.training.reporting import summary
from sockeye_like.training.reporting.launches import LaunchRecord, describe_launch
from sockeye_like.training.run_state import RunState
from sockeye_like.training.step import TrainingStep
from sockeye_like.training.supervision.watchdog import Watchdog

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

logger = logging.getLogger(__name__)


def choose_parallelism(settings: TrainerSettings, workers: Workers) -> Parallelism:
    if not _is_sharded(settings, workers):
        return DataParallel(workers, settings.execution.gradient_compression)
    from sockeye_like.training.checkpoint.shards import require_safetensors
    from sockeye_like.training.distributed.fsdp import FullySharded

    workers.on_all_ranks(require_safetensors)
    return FullySharded(workers, settings.execution)


def open_state_store(model_folder: Path, workers: Workers, mesh: "DeviceMesh | None" = None) -> StateStore:
    return StateFiles(model_folder / STATE_FOLDER_NAME, workers, mesh)


def _is_sharded(settings: TrainerSettings, workers: Workers) -> bool:
    return settings.execution.parallel == "fsdp" and workers.control is not None


def run(
    settings: TrainerSettings,
    source: DataModule,
    hooks: Hooks,
    model_files: Sequence[str],
    words: Sequence[str] | None = None,
) -> TrainState:
    """`model_files` are patterns for what tasks put beside the weights, which an overwrite may delete.

    `words` are the arguments as they were given, for the record.
    """
    with contextlib.ExitStack() as stack:
        logs = stack.enter_context(Logs(settings, own_rank()))
        group = stack.enter_context(process_group(settings))
        watchdog = Watchdog(group, settings.worker_timeout, logs)
        stack.enter_context(watchdog.watching())
        with watchdog.reporting():
            outcome = _run(settings, source, hooks, model_files, words, group.workers, logs, watchdog, stack)
            # Whoever left before the others would no longer notice if one of them froze.
            group.workers.gather(None)
        return outcome


def _run(
    settings: TrainerSettings,
    source: DataModule,
    hooks: Hooks,
    model_files: Sequence[str],
    words: Sequence[str] | None,
    workers: Workers,
    logs: Logs,
    watchdog: Watchdog,
    stack: contextlib.ExitStack,
) -> TrainState:
    stack.enter_context(isolated_randomness(workers.device, settings.execution.deterministic))
    is_sharded = _is_sharded(settings, workers)
    precision = workers.on_all_ranks(lambda: choose_precision(settings.precision, workers.device, is_sharded))
    if workers.control is None and (flags := settings.changed("gradient_compression", "parallel", "hybrid_shard")):
        logger.info("%s: no effect without torchrun.", ", ".join(flags))
    if any(workers.gather(is_sharded)):
        # With other flags, the workers would wait for each other in different collectives.
        consistency.check_workers_agree(settings, {}, workers)
    parallelism = choose_parallelism(settings, workers)
    stack.enter_context(needing_weights(workers.is_primary or not is_sharded))

    output = Path(settings.output)
    folder = OutputFolder(output, open_state_store(output, workers, parallelism.mesh), model_files)
    restarted = any(workers.gather(settings.overwrite_output and launcher.is_restart(output)))
    overwrite = settings.overwrite_output and not restarted
    if restarted:
        logger.info("This is a restart by torchrun or Slurm, so --overwrite-output wipes nothing.")
    sign = workers.rank_zero_only(lambda: _claim(folder, overwrite, settings.dry_run, source, stack))
    inputs = workers.on_all_ranks(source.identify)
    consistency.check_workers_agree(settings, inputs | {"precision": precision.description}, workers)
    state = None if overwrite else folder.states.load()
    if state:
        workers.on_all_ranks(functools.partial(consistency.check_resumable, state, settings, inputs))
    elif is_sharded and plain_values(settings).get("keep_optimizer_state"):
        raise UserError("--parallel fsdp cannot use --keep-optimizer-state. Leave one of them out.")

    # All that can be refused without reading the data has been, so from here on files may change.
    launch = None
    if settings.dry_run:
        scratch, prepares = _temporary_scratch(workers, stack)
    else:
        scratch, prepares = folder.scratch, workers.is_primary
        signature = workers.broadcast_from_rank_zero(lambda: sign() if sign else b"")
        with _writing_to(output):
            workers.rank_zero_only(folder.wipe if overwrite else lambda: folder.state_folder.mkdir(exist_ok=True))
            attempts = workers.gather(launcher.own_attempt() if settings.overwrite_output else None)
            workers.rank_zero_only(lambda: launcher.record_attempts(output, attempts))
            consistency.check_shared_folder(folder.state_folder, workers)
        stack.enter_context(ownership.owning(folder.path, signature))
        description, first_update = describe_launch(settings, words, workers), _updates_of(state)
        launch = workers.rank_zero_only(_writing_to(output)(lambda: LaunchRecord(output, description, first_update)))
        if launch:
            stack.enter_context(launch.noting_the_end())
    keeps_log = not (settings.dry_run or settings.log.no_logfile)
    with _writing_to(output):
        logs.write_to(folder.worker_folder(workers.rank) / "log" if keeps_log else None)
    watchdog.primary_log = folder.path / "log" if keeps_log else None
    with watchdog.stop.interruptible():
        workers.on_all_ranks(lambda: _writing_to(scratch)(source.prepare)(scratch) if prepares else None)
    reseed(workers.device, settings.seed, "first weights")
    job = workers.on_all_ranks(lambda: stack.enter_context(source.open(scratch)))
    for warning in job.warnings:
        logger.warning("%s", warning)
    settings = _with_fitting_rate(_with_fitting_interval(settings, job, state, workers), job)
    if state and job.start.base_weights:
        workers.on_all_ranks(lambda: base_weights.restore(job.start.base_weights, Path(settings.output)))
    precision = within_range(precision, settings.precision, job)
    step = stack.enter_context(TrainingStep(job, settings, precision, parallelism, workers, state))
    run_state = RunState(job, step, settings, hooks.metrics, workers.count)
    if not state and job.start.optimizer_from:
        _warm_start(step, job, job.start.optimizer_from, settings, workers)
    lines = [*job.summary, *summary.plan(job, run_state, settings, workers)]
    if state:
        run_state.load_state_dict(state)
    workers.on_all_ranks(lambda: _check_schedule(run_state, settings))

    if settings.dry_run:
        return summary.finish_dry_run(lines, run_state, state, settings, workers)
    for line in lines:
        logger.info("%s", line)
    header = consistency.state_header(settings, inputs, workers)
    checkpointer = Checkpointer(folder, job, run_state, settings, header, launch, workers)
    if state:
        checkpointer.resume(state)
        summary.log_resume(state, run_state, settings, workers)
    else:
        checkpointer.begin()
    del state
    return Loop(job, run_state, checkpointer, settings, hooks, workers, watchdog).fit()


def _claim(
    folder: OutputFolder, overwrite: bool, dry_run: bool, source: DataModule, stack: contextlib.ExitStack
) -> Callable[[], bytes] | None:
    """Returns what signs the folder."""
    folder.check(overwrite, source.paths)
    refusal = f"Another run is using {folder.path}. Wait for it, stop it, or choose another --output."
    return None if dry_run else stack.enter_context(locks.writing(folder.path, refusal))


def _updates_of(state: State | None) -> int:
    return int(state["progress"]["updates"]) if state else 0


def _check_schedule(run_state: RunState, settings: TrainerSettings) -> None:
    """Refuses limits that ask for updates at a learning rate of 0."""
    if not run_state.stopping.reason_before_schedule():
        limits = settings.stopping.max_updates, settings.stopping.max_num_epochs
        run_state.schedule.check_lasts(
            limits, run_state.progress.updates, run_state.batch_loader, run_state.updates_in_epoch
        )


def _warm_start(step: TrainingStep, job: Job, folder: Path, settings: TrainerSettings, workers: Workers) -> None:
    states = open_state_store(folder, workers)
    parent = states.load()
    if parent and parent["best"] and parent["best"]["has_moments"]:
        del parent["learner"], parent["validated"]
        parent["learner"] = states.load_best()
    state = workers.on_all_ranks(lambda: warm_start_state(step.optimizer, parent, folder, plain_values(settings)))
    if parent and step.muon_matrices is not None:
        workers.on_all_ranks(lambda: check_muon_matrices(job.task.model, step.muon_matrices or [], parent))
    step.parallelism.load_optimizer_state(step.optimizer, state)


def _with_fitting_interval(
    settings: TrainerSettings, job: Job, state: State | None, workers: Workers
) -> TrainerSettings:
    """Fine-tuning data is often so small that the default checkpoint interval would take hundreds of epochs."""
    if not job.start.is_validated_first or settings.origin("checkpoint_interval").source is not Source.DEFAULT:
        return settings
    if state:
        interval = state["arguments"]["checkpoint_interval"]
    else:
        epoch = math.ceil(job.batch_loader.batches_in_epoch / (workers.count * settings.optimization.update_interval))
        interval = min(epoch, settings.checkpoints.checkpoint_interval)
    checkpoints = dataclasses.replace(settings.checkpoints, checkpoint_interval=interval)
    return dataclasses.replace(settings, checkpoints=checkpoints)


def _with_fitting_rate(settings: TrainerSettings, job: Job) -> TrainerSettings:
    """The rate counts as the parent model's, so a resume keeps it."""
    if not job.start.learning_rate or settings.origin("initial_learning_rate").source is not Source.DEFAULT:
        return settings
    logger.info("Learning rate: %g, which suits this model (--initial-learning-rate)", job.start.learning_rate)
    schedule = dataclasses.replace(settings.schedule, initial_learning_rate=job.start.learning_rate)
    origins = {**settings.origins, "initial_learning_rate": Origin(Source.PARENT)}
    return dataclasses.replace(settings, schedule=schedule, origins=origins)


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFailed(f"Could not write to {folder}: {error.strerror or error}. Fix that and run again.") from error


def _temporary_scratch(workers: Workers, stack: contextlib.ExitStack) -> tuple[Path, bool]:
    """A temporary folder on each machine, and whether this worker is the one to fill it."""
    hosts = workers.gather(socket.gethostname())
    owner = hosts.index(hosts[workers.rank])
    path = ""
    if owner == workers.rank:
        path = tempfile.mkdtemp(prefix="sockeye-like-")
        stack.callback(shutil.rmtree, path, ignore_errors=True)
    return Path(workers.gather(path)[owner]), owner == workers.rank
