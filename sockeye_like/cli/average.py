"""The average command."""

import logging
from pathlib import Path

from sockeye_like.cli import Invocation
from sockeye_like.cli.options import AverageSettings
from sockeye_like.core.errors import UserError
from sockeye_like.core.metric_names import HIGHER_IS_BETTER
from sockeye_like.storage.weights import followed, save_tensors
from sockeye_like.training.checkpoint.averaging import average_weights, top_files
from sockeye_like.training.checkpoint.history import MonitoredMetric, read_metrics

logger = logging.getLogger(__name__)


def run(settings: AverageSettings, invocation: Invocation) -> None:
    paths, output = [Path(name) for name in settings.inputs], Path(settings.output)
    invocation.guard.add_inputs(paths)
    if len(paths) == 1 and paths[0].is_dir():
        metric = MonitoredMetric(settings.metric, HIGHER_IS_BETTER[settings.metric])
        paths = top_files(paths[0], read_metrics(paths[0]), metric, settings.n, settings.strategy)
    else:
        for note in settings.without_effect("where files are named", "n", "metric", "strategy"):
            logger.info("%s", note)
    paths = list(map(followed, paths))
    invocation.guard.add_inputs(paths)
    weights = average_weights(paths)
    try:
        save_tensors(weights, output)
    except OSError as error:
        raise UserError(f"--output: cannot write {output}: {error.strerror}.") from error
    logger.info("Wrote the average of %s to %s.", ", ".join(map(str, paths)), output)
