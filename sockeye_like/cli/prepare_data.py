"""The prepare_data command."""

import logging
from pathlib import Path

from sockeye_like.cli import Invocation
from sockeye_like.config.reading import input_paths
from sockeye_like.core.errors import RunFailed
from sockeye_like.data.prepared_folder import check_destination
from sockeye_like.storage import locks
from sockeye_like.storage.files import owning
from sockeye_like.tasks.options import PrepareSettings
from sockeye_like.tasks.table import TASKS

logger = logging.getLogger(__name__)


def run(settings: PrepareSettings, invocation: Invocation) -> None:
    folder, prepare = Path(settings.output), TASKS[settings.task].prepare
    assert prepare
    check_destination(folder, [*input_paths(settings), *settings.argument_files])
    in_use = f"{folder} is in use: it is being prepared or trained on. Wait, or choose another --output."
    with locks.writing(folder, in_use) as sign, owning(folder, sign()):
        invocation.logs.write_to(folder / "log")
        try:
            summary, warnings = prepare(settings, folder)
        except OSError as error:
            raise RunFailed(f"Could not write to {folder}: {error.strerror}. Fix that and run again.") from error
        for line in summary:
            logger.info("%s", line)
        for line in warnings:
            logger.warning("%s", line)
        logger.info("Train on it with --prepared-data %s", folder)
