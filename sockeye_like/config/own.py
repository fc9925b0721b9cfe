"""The settings of `Trainer`, for a user's own model."""

from dataclasses import dataclass

from sockeye_like.config.optimization import OptimizerOptions, ScheduleOptions
from sockeye_like.config.options import options_of, with_default
from sockeye_like.config.training import CheckpointOptions, StoppingOptions, TrainerOptions

_ANY_OPTIMIZERS = ("ema_decay", "update_interval", "gradient_")

#: What a user's own optimiser takes the place of
OPTIMIZER_SETTINGS = [
    name
    for name in (*options_of(OptimizerOptions), *options_of(ScheduleOptions))
    if not name.startswith(_ANY_OPTIMIZERS)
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
class OwnConfig(TrainerOptions):
    """Train a user's own model."""

    optimized_metric: str = with_default(StoppingOptions, "optimized_metric", "loss")
    cache_metric: str = with_default(CheckpointOptions, "cache_metric", "loss")
    decode_and_evaluate: int = with_default(CheckpointOptions, "decode_and_evaluate", 0)
    loader_workers: int | None = with_default(TrainerOptions, "loader_workers", 0)
