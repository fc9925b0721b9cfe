"""The settings of `Trainer`, for a user's own model."""

from dataclasses import dataclass

from sockeye_like.config.optimization import OptimizerOptions, ScheduleOptions
from sockeye_like.config.options import group, options_of
from sockeye_like.config.training import CheckpointOptions, ExecutionOptions, StoppingOptions, TrainerSettings

_FOR_ANY_OPTIMIZER = ("ema_decay", "update_interval", "gradient_")

#: What a user's own optimizer takes the place of
OPTIMIZER_SETTINGS = [
    name
    for name in (*options_of(OptimizerOptions), *options_of(ScheduleOptions))
    if not name.startswith(_FOR_ANY_OPTIMIZER)
]
#: What only the built-in tasks have a use for
BUILT_IN_SETTINGS = [
    "decode_and_evaluate",
    "stop_training_on_decoder_failure",
    "loader_workers",
    "env",
    "tensorboard_embeddings",
]


@dataclass(frozen=True, kw_only=True)
class CustomSettings(TrainerSettings):
    stopping: StoppingOptions = group(StoppingOptions, optimized_metric="loss")
    checkpoints: CheckpointOptions = group(CheckpointOptions, cache_metric="loss", decode_and_evaluate=0)
    execution: ExecutionOptions = group(ExecutionOptions, loader_workers=0)
