"""Telling the user what a run is about to do, in its log or as the report of a dry run."""

import logging
import math

from sockeye_like.config.training import TrainerSettings
from sockeye_like.core.callbacks import TrainState
from sockeye_like.training.checkpoint.states import State
from sockeye_like.training.distributed.agreement import changes_on_resume
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.run_state import RunState

logger = logging.getLogger(__name__)


def plan(run: RunState, size: int | None, options: TrainerSettings, workers: Workers) -> list[str]:
    batches = run.batches_per_update
    exchange = (
        "" if workers.control is None else f", then DDP over {'NCCL' if workers.device.type == 'cuda' else 'gloo'}"
    )
    beat = (
        "each epoch"
        if options.checkpoints.checkpoint_each_epoch
        else f"every {options.checkpoints.checkpoint_interval:,} updates"
    )
    return [
        f"Effective batch size: {f'{size * batches:,} = {size:,} x ' if size else ''}"
        f"{workers.count} worker{'s' * (workers.count > 1)} x update interval {options.optimization.update_interval}"
        + f"; the rate is scaled by {run.schedule.scale:.3g}"
        * bool(options.schedule.learning_rate_reference_batch),
        f"Precision: {run.learner.precision.description}",
        f"Execution: {run.learner.execution}{exchange}",
        f"Checkpoints: {beat}, the best by {run.criterion.name}",
        f"Stopping: {run.stopping.describe()}",
    ]


def log_resume(state: State, run: RunState, options: TrainerSettings, workers: Workers) -> None:
    logger.info("Resuming the run in %s at update %d.", options.output, run.progress.updates)
    for line in changes_on_resume(state, options, workers):
        logger.info("  Changed: %s", line)
    span = run.schedule.span
    if span and span != (options.stopping.max_updates, options.stopping.max_num_epochs):
        ends = [f"{unit} {end}" for unit, end in zip(("update", "the end of epoch"), span, strict=True) if end]
        logger.warning("The schedule keeps the length that it started with: from %s the rate is 0.", " or ".join(ends))


def finish_dry_run(
    lines: list[str], run: RunState, state: State | None, options: TrainerSettings, workers: Workers
) -> TrainState:
    """Run one update and print the report."""
    if state:
        run.load_state_dict(state)
        reason = run.stopping.reason()
        verdict = [
            f"Output: would resume the run in {options.output} at update {run.progress.updates}"
            + (f", and end at once: {reason}" if reason else ""),
            *(f"  Changed: {line}" for line in changes_on_resume(state, options, workers)),
        ]
    else:
        wiping = ", after deleting any run that is there" * options.overwrite_output
        verdict = [f"Output: would not resume, but start a new run in {options.output}{wiping}"]
    updates_in_epoch = math.ceil(run.feed.batches_in_epoch / run.batches_per_update)
    before = run.outcome()
    result = run.advance()
    trial = (
        f"Trial update: {result.tally.count:,.0f} {run.unit}, loss {result.tally.loss:.3f}, "
        f"gradient norm {result.gradient_norm:.3g}; an epoch has {updates_in_epoch:,} updates"
    )
    if workers.is_primary:
        print(*lines, trial, *verdict, "The dry run passed, and nothing was kept.", sep="\n", flush=True)
    return before
