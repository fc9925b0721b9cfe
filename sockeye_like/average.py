"""The average command."""

import logging
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.config.average import AverageConfig
from sockeye_like.config.reading import read_config
from sockeye_like.config.training import HIGHER_IS_BETTER
from sockeye_like.errors import UserError
from sockeye_like.process import run_command

logger = logging.getLogger("sockeye_like.average")


def _average(words: list[str]) -> None:
    config = read_config(AverageConfig, "average", words)
    from sockeye_like.logs import Logs
    from sockeye_like.training.averaging import average_weights, top_files
    from sockeye_like.training.history import Criterion
    from sockeye_like.training.metrics_files import read_metrics
    from sockeye_like.weight_files import save_tensors

    paths, output = [Path(name) for name in config.inputs], Path(config.output)
    with Logs(config):
        if len(paths) == 1 and paths[0].is_dir():
            criterion = Criterion(config.metric, HIGHER_IS_BETTER[config.metric])
            paths = top_files(paths[0], read_metrics(paths[0]), criterion, config.n, config.strategy)
        else:
            for note in config.without_effect("where files are named", "n", "metric", "strategy"):
                logger.info("%s", note)
        weights = average_weights(paths)
        # A link such as params.best is itself replaced, and what it points to is kept.
        if output.is_file() and not output.is_symlink() and any(map(output.samefile, paths)):
            raise UserError(f"--output {output} is also an input, which would be lost. Choose another.")
        try:
            save_tensors(weights, output)
        except OSError as error:
            raise UserError(f"--output: cannot write {output}: {error.strerror}.") from error
        logger.info("Wrote the average of %s to %s.", ", ".join(map(str, paths)), output)


def main(words: Sequence[str] | None = None) -> None:
    run_command(_average, words)


if __name__ == "__main__":
    main()
