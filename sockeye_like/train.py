"""The train command, and `train` for Python."""

import argparse
from collections.abc import Callable, Sequence

from sockeye_like.config.metric_checks import metric_faults
from sockeye_like.config.reading import read_config
from sockeye_like.config.train import TrainConfig
from sockeye_like.hooks import CheckpointEvent, Hooks, TrainState
from sockeye_like.process import environment, keep_freed_memory, run_command, use_huge_pages
from sockeye_like.protocols import JobSource, Metric

__all__ = ["TrainConfig", "train"]


def train(
    args: Sequence[str] | argparse.Namespace | TrainConfig,
    custom_metrics_logger: Callable[[dict[str, float], int], object] | None = None,
    checkpoint_callback: Callable[[int], object] | None = None,
    *,
    metrics: Sequence[Metric] = (),
    callbacks: Sequence[Callable[[CheckpointEvent], object]] = (),
) -> TrainState:
    """Train a model, or go on with the run in the output folder.

    The hooks run on the primary worker, at each checkpoint, once its files are safely on disk.
    Raises `UserError` for faults in the flags or files, `RunFailed` for divergence and the like, and
    `Interrupted` after saving on a signal.
    """
    config = read_config(TrainConfig, "train", args, lambda config: metric_faults(config, metrics))
    with environment(config.env):
        # torch takes seconds to import and reads the environment as it does, so it comes after both steps above.
        from sockeye_like.training.run import run

        hooks = Hooks(custom_metrics_logger, checkpoint_callback, metrics, callbacks)
        return run(config, _source(config), hooks)


def _source(config: TrainConfig) -> JobSource:
    if config.task == "speech":
        from sockeye_like.tasks.speech.source import SpeechSource

        return SpeechSource(config)
    from sockeye_like.tasks.translation.source import TranslationSource

    return TranslationSource(config)


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    use_huge_pages()
    run_command(train, words)


if __name__ == "__main__":
    main()
