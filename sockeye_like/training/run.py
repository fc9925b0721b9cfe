"""From settings to a finished run: workers, the folder, the data, a fresh start or a resume, and the loop."""

import contextlib
import dataclasses
import logging
import math
import shutil
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.config.options import Source
from sockeye_like.config.training import TrainerSettings
from sockeye_like.core.callbacks import Hooks, TrainState
from sockeye_like.core.errors import RunFailed
from sockeye_like.core.protocols import Job, JobSource
from sockeye_like.runtime import locks
from sockeye_like.runtime.logs import Logs
from sockeye_like.runtime.weight_files import copy_to_cpu
from sockeye_like.training.checkpoint.folder import OutputFolder
from sockeye_like.training.checkpoint.states import State
from sockeye_like.training.distributed import agreement
from sockeye_like.training.distributed.process_group import is_restart, joining, own_rank
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.loop import Loop
from sockeye_like.training.optim.warm_start import inherit_moments
from sockeye_like.training.precision.choice import choose_precision
from sockeye_like.training.randomness import own_randomness, reseed
from sockeye_like.training.reporting import summary
from sockeye_like.training.run_state import RunState

logger = logging.getLogger(__name__)


def run(options: TrainerSettings, source: JobSource, hooks: Hooks, model_files: Sequence[str]) -> TrainState:
    """`model_files` are patterns for what tasks put beside the weights, which an overwrite may delete."""
    with contextlib.ExitStack() as stack:
        logs = stack.enter_context(Logs(options, own_rank()))
        workers = stack.enter_context(joining(options))
        stack.enter_context(own_randomness(workers.device, options.execution.deterministic))
        precision = workers.together(lambda: choose_precision(options.precision, workers.device))
        if workers.control is None and options.changed("gradient_compression"):
            logger.info("--gradient-compression: no effect without torchrun.")

        folder = OutputFolder(Path(options.output), model_files)
        restarted = any(workers.gather(is_restart()))
        overwrite = options.overwrite_output and not restarted
        if options.overwrite_output and restarted:
            logger.info("This is a restart by torchrun or Slurm, so --overwrite-output wipes nothing.")
        workers.on_primary(lambda: _claim(folder, options, overwrite, source, stack))
        inputs = workers.together(source.identify)
        agreement.check_workers_agree(options, inputs | {"precision": precision.description}, workers)
        state = None if overwrite else _load_state(folder, options, inputs, workers)

        # Nothing has been refused, so from here on files may change.
        if options.dry_run:
            scratch, prepares = _temporary_scratch(workers, stack)
        else:
            scratch, prepares = folder.scratch, workers.is_primary
            workers.on_primary(folder.wipe if overwrite else lambda: folder.state_folder.mkdir(exist_ok=True))
            agreement.check_shared_folder(folder.state_folder, workers)
        keeps_log = not (options.dry_run or options.log.no_logfile)
        logs.write_to(folder.worker_folder(workers.rank) / "log" if keeps_log else None)
        workers.together(lambda: _prepare(source, scratch) if prepares else None)
        reseed(workers.device, options.seed, "first weights")
        job = workers.together(lambda: stack.enter_context(source.open(scratch)))
        for warning in job.warnings:
            logger.warning("%s", warning)
        if not job.start.is_seeded:
            job.task.model.load_state_dict(workers.share(copy_to_cpu(job.task.model.state_dict())))
        options = _with_fitting_interval(options, job, state, workers)
        run_state = RunState(job, options, hooks, precision, workers)
        stack.callback(run_state.learner.close)
        if not state and (earlier := job.start.optimizer_from):
            workers.together(lambda: inherit_moments(run_state.learner.optimizer, earlier, options))
        lines = [*job.summary, *summary.plan(run_state, job.batch_size, options, workers)]

        if options.dry_run:
            return summary.finish_dry_run(lines, run_state, state, options, workers)
        for line in lines:
            logger.info("%s", line)
        loop = Loop(job, run_state, options, hooks, workers, folder, agreement.header_of(options, inputs, workers))
        if state:
            loop.resume(state)
            summary.log_resume(state, run_state, options, workers)
        else:
            loop.begin()
        del state
        return loop.fit()


def _claim(
    folder: OutputFolder, options: TrainerSettings, overwrite: bool, source: JobSource, stack: contextlib.ExitStack
) -> None:
    folder.check(overwrite, source.paths)
    if not options.dry_run:
        refusal = f"Another run is using {folder.path}. Wait for it, stop it, or choose another --output."
        stack.enter_context(locks.writing(folder.path, refusal))


def _load_state(
    folder: OutputFolder, options: TrainerSettings, inputs: dict[str, str], workers: Workers
) -> State | None:
    def load() -> State | None:
        state = folder.states.load()
        if state:
            agreement.check_resumable(state, options, inputs)
        return state

    state = workers.together(load if workers.is_primary else lambda: None)
    shared = workers.share(state and state | {"best": None, "validated": None})
    return state or shared


def _with_fitting_interval(
    options: TrainerSettings, job: Job, state: State | None, workers: Workers
) -> TrainerSettings:
    """Fine-tuning data is often so small that the default interval would take hundreds of epochs."""
    if not job.start.is_validated_first or options.origin("checkpoint_interval").source is not Source.DEFAULT:
        return options
    epoch = math.ceil(job.feed.batches_in_epoch / (workers.count * options.optimization.update_interval))
    interval = (
        state["arguments"]["checkpoint_interval"] if state else min(epoch, options.checkpoints.checkpoint_interval)
    )
    return dataclasses.replace(
        options, checkpoints=dataclasses.replace(options.checkpoints, checkpoint_interval=interval)
    )


def _prepare(source: JobSource, scratch: Path) -> None:
    try:
        source.prepare(scratch)
    except OSError as error:
        raise RunFailed(f"Could not write to {scratch}: {error.strerror}. Mend that and run again.") from error


def _temporary_scratch(workers: Workers, stack: contextlib.ExitStack) -> tuple[Path, bool]:
    """A temporary folder on each machine, and whether this worker is the one to fill it."""
    hosts = workers.gather(socket.gethostname())
    owner = hosts.index(hosts[workers.rank])
    path = ""
    if owner == workers.rank:
        path = tempfile.mkdtemp(prefix="sockeye-like-")
        stack.callback(shutil.rmtree, path, ignore_errors=True)
    return Path(workers.gather(path)[owner]), owner == workers.rank
