"""The prepare_data command."""

import logging
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.config.reading import input_paths, read_settings
from sockeye_like.core.errors import RunFailed
from sockeye_like.process.lifecycle import run_command
from sockeye_like.tasks.table import TASKS, prepare_settings

logger = logging.getLogger(__name__)


def _prepare(words: list[str]) -> None:
    settings = read_settings(prepare_settings(), "prepare_data", words)
    from sockeye_like.data.prepared_folder import check_destination
    from sockeye_like.process.logs import Logs
    from sockeye_like.storage import files as ownership
    from sockeye_like.storage import locks

    folder, prepare = Path(settings.output), TASKS[settings.task].prepare
    assert prepare
    check_destination(folder, [*input_paths(settings), *settings.argument_files])
    in_use = f"{folder} is in use: it is being prepared or trained on. Wait, or choose another --output."
    with Logs(settings) as logs, locks.writing(folder, in_use) as sign, ownership.owning(folder, sign()):
        logs.write_to(folder / "log")
        try:
            summary, warnings = prepare(settings, folder)
        except OSError as error:
            raise RunFailed(f"Could not write to {folder}: {error.strerror}. Fix that and run again.") from error
        for line in summary:
            logger.info("%s", line)
        for line in warnings:
            logger.warning("%s", line)
        logger.info("Train on it with --prepared-data %s", folder)


def main(words: Sequence[str] | None = None) -> None:
    run_command(_prepare, words)
