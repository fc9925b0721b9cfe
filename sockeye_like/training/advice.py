"""Warnings for settings that are allowed, but hardly what was meant for this model and data."""

import math
from collections.abc import Iterator

from sockeye_like.core.protocols import Job
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.run_state import RunState

#: The peaks of the learning rate that anything trains with: under Adam and its like, and under SGD
_ADAPTIVE_RATES, _SGD_RATES = (1e-7, 0.1), (1e-6, 10.0)
_LEAST_RATE_FROM_SCRATCH = 2e-5
#: How far below and above the rate that suits a pretrained model its peak may lie
_AROUND_A_SUITED_RATE = 1 / 50, 12
_MOST_EPOCHS_TO_A_CHECKPOINT = 10


def warnings_on_settings(job: Job, run: RunState, settings: TrainerSettings) -> Iterator[str]:
    last, interval, average = run.last_update(), run.checkpoint_interval, settings.checkpoints.average_best
    if not job.custom_optimizer:
        yield from _on_the_rate(job, run, settings)
        if last and (warmup := settings.schedule.learning_rate_warmup) > last:
            yield f"The run ends at update {last:,}, within its --learning-rate-warmup of {warmup:,}."
    count = run.checkpoints_until(last) if last and interval else None
    few = f"the run makes only {count} {'checkpoint' if count == 1 else 'checkpoints'}. Lower --checkpoint-interval."
    if count and settings.given("average_best") and average > count:
        yield f"--average-best is {average}, but {few}"
    if count and settings.given("max_num_checkpoint_not_improved") and (settings.patience or 0) >= count:
        yield f"Early stopping waits for {settings.patience} checkpoints without improvement, but {few}"
    epochs = interval / run.updates_in_epoch if run.updates_in_epoch else 0
    if settings.given("checkpoint_interval") and settings.patience and epochs > _MOST_EPOCHS_TO_A_CHECKPOINT:
        yield (
            f"--checkpoint-interval {interval:,} is {epochs:,.0f} epochs, so early stopping cannot end the run before "
            f"epoch {(settings.patience + 1) * epochs:,.0f}. Leave it out for a checkpoint about every epoch."
        )


def _on_the_rate(job: Job, run: RunState, settings: TrainerSettings) -> Iterator[str]:
    peak, base = run.peak_rate(), settings.schedule.initial_learning_rate
    is_sgd = settings.optimization.optimizer == "sgd"
    least, most = _SGD_RATES if is_sgd else _ADAPTIVE_RATES
    if (suited := job.start.learning_rate) and not is_sgd:
        least, most = (suited * factor for factor in _AROUND_A_SUITED_RATE)
    elif job.start.is_seeded and not job.start.is_validated_first:
        least = _LEAST_RATE_FROM_SCRATCH
    usual = f" {suited:g} suits this model." if suited and not is_sgd else ""
    if peak > most:
        yield f"The learning rate peaks at {peak:.3g}, which is far too high.{usual} Lower --initial-learning-rate."
    # A run that ends within its warmup gets a warning of its own.
    elif peak < least and (run.last_update() or math.inf) > settings.schedule.learning_rate_warmup:
        remedy = "Raise --initial-learning-rate."
        if settings.schedule.learning_rate_scheduler_type in ("inv-sqrt-decay", "noam"):
            remedy = (
                f"{settings.schedule.learning_rate_scheduler_type} scales --initial-learning-rate down: for a peak of "
                f"{base:g}, give {base * base / peak:.3g}."
            )
        yield f"The learning rate peaks at only {peak:.3g}, so the model will hardly learn.{usual} {remedy}"
