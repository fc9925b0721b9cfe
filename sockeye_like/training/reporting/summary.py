"""What the log says about a run: its plan, a resume and each checkpoint. A dry run's report begins with the plan."""

import logging
from collections.abc import Iterator, Sequence

from torch import nn

from sockeye_like.core.callbacks import TrainState
from sockeye_like.core.protocols import Job
from sockeye_like.storage.migrations import State
from sockeye_like.training.checkpoint.history import loss_name
from sockeye_like.training.distributed.consistency import changes_on_resume
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.run_state import RunState
from sockeye_like.training.step import TrainingStep

logger = logging.getLogger(__name__)


def plan(job: Job, run: RunState, settings: TrainerSettings, workers: Workers) -> list[str]:
    checkpoints = settings.checkpoints
    when = "each epoch" if checkpoints.checkpoint_each_epoch else f"every {checkpoints.checkpoint_interval:,} updates"
    muon = run.step.muon_matrices
    return [
        *job.summary,
        *_batches(job, run, settings, workers),
        *([] if muon is None else [f"Optimizer: {_muon_groups(job.task.model, muon)}"]),
        f"Precision: {run.step.precision.description}",
        f"Execution: {_execution(run.step)}",
        f"Checkpoints: {when}, {f'the best by {run.monitored.name}' if job.validation else 'without validation'}",
        f"Stopping: {run.stopping.describe()}",
    ]


def log_resume(state: State, run: RunState, settings: TrainerSettings, workers: Workers) -> None:
    logger.info("Resuming the run in %s at update %d.", settings.output, run.progress.updates)
    for line in changes_on_resume(state, settings, workers):
        logger.info("  Changed: %s", line)


def log_epoch(run: RunState) -> None:
    means = run.progress.since_checkpoint.means(with_loss=True)
    logger.info(
        "Epoch %d: %s.", run.batch_loader.epoch, ", ".join(f"{key} {format_score(mean)}" for key, mean in means.items())
    )


def log_checkpoint(run: RunState, score_names: Sequence[str], is_validated: bool) -> None:
    """Logs the newest checkpoint of the history."""
    rows = run.history.all_rows
    row, best = rows[-1], run.monitored.best(rows)
    names = [loss_name(row), *score_names, run.monitored.name]
    keys = [key for key in dict.fromkeys([f"{names[0]}-train", *(f"{name}-val" for name in names)]) if key in row]
    scores = ", ".join(f"{key} {format_score(row[key])}" for key in keys)
    verdict = "the best so far" if best == len(rows) else f"the best is {best}"
    logger.info(
        "Checkpoint %d at update %d: %s.", len(rows), row["updates"], f"{scores}; {verdict}" if is_validated else scores
    )


def log_end(outcome: TrainState, reason: str, metric: str | None) -> None:
    """`metric` is the monitored one, or None without validation."""
    best = f"The best checkpoint is {outcome.best_checkpoint}, with {metric} {format_score(outcome.best_metric)}"
    logger.info(
        "%s at update %d: %s. %s.",
        "Training has ended" if outcome.trained else "Nothing is left to train",
        *(outcome.updates, reason, best if metric else "The result is the last checkpoint"),
    )


def format_score(value: float | None) -> str:
    return "missing" if value is None else f"{value:.4g}"


def verdict(run: RunState, state: State | None, settings: TrainerSettings, workers: Workers) -> list[str]:
    """What a dry run says that the real one would do with the folder."""
    if not state:
        wipes = ", after deleting any run that is there" if settings.overwrite_output else ""
        return [f"Output: would not resume, but start a new run in {settings.output}{wipes}"]
    line = f"Output: would resume the run in {settings.output} at update {run.progress.updates}"
    if reason := run.stopping.reason():
        line += f", and end at once: {reason}"
    return [line, *(f"  Changed: {change}" for change in changes_on_resume(state, settings, workers))]


def _batches(job: Job, run: RunState, settings: TrainerSettings, workers: Workers) -> Iterator[str]:
    size, count, interval = job.batch_size, run.batches_per_update, settings.updates.update_interval
    sizer, is_scaled = run.step.sizer, settings.schedule.learning_rate_reference_batch
    scaling = f"; the learning rate is scaled by {run.schedule.scale:.3g}" if is_scaled else ""
    if settings.updates.global_batch_size:
        sharing = f", shared among {workers.count} workers" if workers.count > 1 else ""
        yield f"Global batch size: {size:,} {job.batch_unit}{sharing}{scaling}"
    else:
        steps = _counted(interval, "gradient accumulation step")
        factors = f"{_counted(workers.count, 'worker')} x {steps} (--update-interval)"
        if count != workers.count * interval:
            factors = f"{count:,} (--batches-per-update)"
        if size:
            yield f"Batch: {size:,} {job.batch_unit}"
        yield f"Effective batch size: {f'{size * count:,} = {size:,} x ' if size else ''}{factors}{scaling}"
    if most := max((len(sizer.cut.rounds(trial.batch.widths)) for trial in sizer.largest), default=0):
        limit = f", since {sizer.describe_limit()}" if most > 1 else ""
        yield f"Passes: {most:,} for a worker's share of the largest batch{limit}"


def _execution(step: TrainingStep) -> str:
    text = step.execution
    if step.recomputation:
        text += f", with activation checkpointing of {_counted(step.recomputation.parts, 'part')}"
    if step.parallelism.description:
        text += f", then {step.parallelism.description}"
    return text


def _muon_groups(model: nn.Module, muon_matrices: Sequence[str]) -> str:
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters() if parameter.requires_grad}
    muon = [sizes.pop(name) for name in muon_matrices]
    return (
        f"Muon for {_counted(len(muon), 'hidden weight tensor')} ({sum(muon):,} parameters), "
        f"AdamW for {_counted(len(sizes), 'other tensor')} ({sum(sizes.values()):,} parameters)"
    )


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
