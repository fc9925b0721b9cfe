"""The average command."""

import logging
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.cli.options import AverageSettings
from sockeye_like.config.reading import read_settings
from sockeye_like.core.errors import UserError
from sockeye_like.core.metric_names import HIGHER_IS_BETTER
from sockeye_like.process.lifecycle import run_command
from sockeye_like.storage.output_guard import OutputGuard

logger = logging.getLogger(__name__)


def _average(words: list[str]) -> None:
    settings = read_settings(AverageSettings, "average", words)
    from sockeye_like.process.logs import Logs
    from sockeye_like.storage.model_dir import AVERAGE_NAME, BEST_NAME
    from sockeye_like.storage.tensor_files import save_tensors
    from sockeye_like.storage.weights import followed
    from sockeye_like.training.checkpoint.averaging import average_weights, top_files
    from sockeye_like.training.checkpoint.history import MonitoredMetric, read_metrics

    paths, output = [Path(name) for name in settings.inputs], Path(settings.output)
    guard = OutputGuard(settings, paths, replaces=(BEST_NAME, AVERAGE_NAME))
    with Logs(settings):
        if len(paths) == 1 and paths[0].is_dir():
            criterion = MonitoredMetric(settings.metric, HIGHER_IS_BETTER[settings.metric])
            paths = top_files(paths[0], read_metrics(paths[0]), criterion, settings.n, settings.strategy)
        else:
            for note in settings.without_effect("where files are named", "n", "metric", "strategy"):
                logger.info("%s", note)
        paths = list(map(followed, paths))
        guard.add_inputs(paths)
        weights = average_weights(paths)
        try:
            save_tensors(weights, output)
        except OSError as error:
            raise UserError(f"--output: cannot write {output}: {error.strerror}.") from error
        logger.info("Wrote the average of %s to %s.", ", ".join(map(str, paths)), output)


def main(words: Sequence[str] | None = None) -> None:
    run_command(_average, words)
