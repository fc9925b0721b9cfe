"""Settings as frozen dataclasses. Nothing here imports torch."""

from sockeye_like.config.train import TrainConfig

__all__ = ["TrainConfig"]
