"""One trainer for sequence models. Importing this package does not import torch."""

from sockeye_like.api.launch import launch
from sockeye_like.api.load import Model, Stream, load
from sockeye_like.api.trainer import Trainer
from sockeye_like.core.callbacks import Callback, CheckpointEvent, EndEvent, StartEvent, TrainState, UpdateEvent
from sockeye_like.core.errors import Interrupted, LinesFailed, RunFailed, UserError
from sockeye_like.core.protocols import Loss, LossStep, Metric, Task
from sockeye_like.core.results import Transcription, Translation, Word
from sockeye_like.core.version import __version__

__all__ = [
    "Callback",
    "CheckpointEvent",
    "EndEvent",
    "Interrupted",
    "LinesFailed",
    "Loss",
    "LossStep",
    "Metric",
    "Model",
    "RunFailed",
    "StartEvent",
    "Stream",
    "Task",
    "TrainState",
    "Trainer",
    "Transcription",
    "Translation",
    "UpdateEvent",
    "UserError",
    "Word",
    "__version__",
    "launch",
    "load",
]
