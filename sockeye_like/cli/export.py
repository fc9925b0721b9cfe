"""The export command."""

import logging
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.cli.options import ExportSettings
from sockeye_like.config.reading import read_settings
from sockeye_like.core.errors import UserError
from sockeye_like.process.lifecycle import run_command
from sockeye_like.storage.model_dir import PROGRAMS

logger = logging.getLogger(__name__)


def _export(words: list[str]) -> None:
    settings = read_settings(ExportSettings, "export", words)
    from sockeye_like.cli.exporting import write_export
    from sockeye_like.process.logs import Logs
    from sockeye_like.storage.locks import creating_folder

    output = Path(settings.output).resolve()
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"--output {settings.output} is not empty. Delete it, or choose another.")
    with Logs(settings):
        try:
            with creating_folder(output) as folder:
                usage = write_export(settings, folder)
        except OSError as error:
            raise UserError(f"--output: cannot write {settings.output}: {error.strerror}.") from error
        logger.info("Wrote a %s model in %s to %s.", PROGRAMS[settings.format], settings.dtype, settings.output)
        for line in usage:
            logger.info("%s", line)


def main(words: Sequence[str] | None = None) -> None:
    run_command(_export, words)
