"""The settings of `Trainer`, for a custom model."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config.options import group, options_of
from sockeye_like.training.optim.options import SPANNING_SCHEDULES, OptimizerOptions, ScheduleOptions
from sockeye_like.training.options import (
    CheckpointOptions,
    ExecutionOptions,
    StoppingOptions,
    TrainerSettings,
    batch_requirements,
)

_FOR_ANY_OPTIMIZER = ("ema_decay", "gradient_")
_ON_A_PLATEAU = (
    "learning_rate_scheduler_type",
    "learning_rate_reduce_factor",
    "learning_rate_reduce_num_not_improved",
    "min_learning_rate",
)

#: The settings that a custom optimizer takes the place of
OPTIMIZER_SETTINGS = [
    name
    for name in (*options_of(OptimizerOptions), *options_of(ScheduleOptions))
    if not name.startswith(_FOR_ANY_OPTIMIZER)
]
#: The settings that only the built-in tasks have a use for
BUILT_IN_SETTINGS = [
    "batches_per_update",
    "decode_and_evaluate",
    "metric_tokenizer",
    "stop_training_on_decoder_failure",
    "loader_workers",
    "env",
    "tensorboard_embeddings",
]


@dataclass(frozen=True, kw_only=True)
class CustomSettings(TrainerSettings):
    has_decoder = False

    stopping: StoppingOptions = group(StoppingOptions, optimized_metric="loss")
    checkpoints: CheckpointOptions = group(CheckpointOptions, cache_metric="loss", decode_and_evaluate=0)
    execution: ExecutionOptions = group(ExecutionOptions, loader_workers=0)

    requirements = batch_requirements()

    def errors_without_validation(self) -> Iterator[str]:
        stopping, schedule = self.stopping, self.schedule.learning_rate_scheduler_type
        needing = {
            "optimized_metric": self.given("optimized_metric"),
            "max_num_checkpoint_not_improved": self.given("max_num_checkpoint_not_improved")
            and self.patience is not None,
            "average_best": self.checkpoints.average_best,
            "cache_last_best_params": self.checkpoints.cache_last_best_params,
            f"the schedule {schedule}": schedule in ("plateau-reduce", "anneal") and self.given(*_ON_A_PLATEAU),
        }
        if names := [name for name, is_used in needing.items() if is_used]:
            yield f"Validation data is needed for {', '.join(names)}."
        if not stopping.has_limit and self.patience is not None and not needing["max_num_checkpoint_not_improved"]:
            yield "Without validation data nothing stops the run early. Give a limit, such as max_num_epochs."

    def errors_without_length(self) -> Iterator[str]:
        """The errors where the training data does not tell how long an epoch is."""
        schedule = self.schedule.learning_rate_scheduler_type
        if schedule in SPANNING_SCHEDULES and not self.stopping.max_updates:
            yield f"The training data has no length, so the schedule {schedule} needs max_updates."
        if self.schedule.learning_rate_reference_batch and self.schedule.learning_rate_ramp_epochs:
            yield "The training data has no length, so learning_rate_ramp_epochs must be 0."
