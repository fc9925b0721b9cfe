"""One trainer for sequence models. Importing this package does not import torch."""

from sockeye_like.errors import Interrupted, RunFailed, UserError
from sockeye_like.hooks import CheckpointEvent, TrainState
from sockeye_like.launching import launch
from sockeye_like.loading import Model, Stream, load
from sockeye_like.protocols import Loss, Metric, Task
from sockeye_like.results import Transcription, Translation, Word
from sockeye_like.trainer import Trainer
from sockeye_like.version import __version__

__all__ = [
    "CheckpointEvent",
    "Interrupted",
    "Loss",
    "Metric",
    "Model",
    "RunFailed",
    "Stream",
    "Task",
    "TrainState",
    "Trainer",
    "Transcription",
    "Translation",
    "UserError",
    "Word",
    "__version__",
    "launch",
    "load",
]
