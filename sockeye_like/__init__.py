"""One trainer for sequence models. Importing this package does not import torch."""

from sockeye_like.errors import Interrupted, RunFailed, UserError
from sockeye_like.hooks import CheckpointEvent, TrainState
from sockeye_like.loading import Model, load
from sockeye_like.protocols import Metric
from sockeye_like.results import Translation
from sockeye_like.version import __version__

__all__ = [
    "CheckpointEvent",
    "Interrupted",
    "Metric",
    "Model",
    "RunFailed",
    "TrainState",
    "Translation",
    "UserError",
    "__version__",
    "load",
]
