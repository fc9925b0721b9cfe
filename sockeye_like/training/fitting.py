"""The defaults that follow from the data, the model and the workers. A run stores them as its settings."""

import dataclasses
import logging
import math

from sockeye_like.config.options import Origin, Source
from sockeye_like.core.protocols import Job
from sockeye_like.storage.migrations import State
from sockeye_like.training.options import TrainerSettings

logger = logging.getLogger(__name__)

#: Random weights gain too little in fewer updates for patience to go by.
_LEAST_INTERVAL_FROM_SCRATCH = 10
#: Each checkpoint takes time and keeps its weights, so a run that no early stopping watches makes no more.
_MOST_CHECKPOINTS = 50


def fitted(settings: TrainerSettings, job: Job, state: State | None, workers: int) -> TrainerSettings:
    count = settings.batches_in_update(workers)
    if not settings.updates.global_batch_size:
        settings = dataclasses.replace(
            settings, updates=dataclasses.replace(settings.updates, batches_per_update=count)
        )
    if (
        settings.origin("checkpoint_interval").source is Source.DEFAULT
        and not settings.checkpoints.checkpoint_each_epoch
    ):
        interval = state["arguments"]["checkpoint_interval"] if state else _interval(settings, job, count)
        checkpoints = dataclasses.replace(settings.checkpoints, checkpoint_interval=interval)
        # A resume never begins to delete what the run has kept.
        may_prune = not state or state["arguments"]["keep_last_params"] == _MOST_CHECKPOINTS
        if may_prune and interval < settings.checkpoints.checkpoint_interval and _may_fill_the_disk(settings):
            checkpoints = dataclasses.replace(checkpoints, keep_last_params=_MOST_CHECKPOINTS)
        settings = dataclasses.replace(settings, checkpoints=checkpoints)
    return _with_suited_rate(settings, job)


def _interval(settings: TrainerSettings, job: Job, batches_per_update: int) -> int:
    """The updates of whole epochs, as a rule of one. On a small corpus, the usual interval is hundreds of epochs."""
    usual, stopping = settings.checkpoints.checkpoint_interval, settings.stopping
    if not (epoch := math.ceil(job.batch_loader.batches_in_epoch / batches_per_update)):
        return usual
    least = 1.0 if job.start.is_validated_first else _LEAST_INTERVAL_FROM_SCRATCH
    ends = list(filter(None, (stopping.max_updates, (stopping.max_num_epochs or 0) * epoch)))
    if ends and settings.patience is None:
        least = max(least, min(ends) / _MOST_CHECKPOINTS)
    return min(usual, epoch * math.ceil(least / epoch))


def _may_fill_the_disk(settings: TrainerSettings) -> bool:
    """Whether it keeps the weights of every checkpoint, and nothing bounds their number."""
    stopping = settings.stopping
    has_end = settings.patience is not None or stopping.max_updates or stopping.max_num_epochs
    return not (has_end or stopping.max_checkpoints) and settings.origin("keep_last_params").source is Source.DEFAULT


def _with_suited_rate(settings: TrainerSettings, job: Job) -> TrainerSettings:
    """The rate counts as the parent model's, so a resume keeps it."""
    if not job.start.learning_rate or settings.origin("initial_learning_rate").source is not Source.DEFAULT:
        return settings
    logger.info("Learning rate: %g, which suits this model (--initial-learning-rate)", job.start.learning_rate)
    schedule = dataclasses.replace(settings.schedule, initial_learning_rate=job.start.learning_rate)
    origins = {**settings.origins, "initial_learning_rate": Origin(Source.PARENT)}
    return dataclasses.replace(settings, schedule=schedule, origins=origins)
