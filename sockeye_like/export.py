"""The export command."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.config.export import ExportConfig
from sockeye_like.config.reading import read_config
from sockeye_like.errors import UserError
from sockeye_like.process import run_command

logger = logging.getLogger("sockeye_like.export")


def _export(words: list[str]) -> None:
    config = read_config(ExportConfig, "export", words)
    from sockeye_like.logs import Logs
    from sockeye_like.tasks.translation.ctranslate2_export import write_ctranslate2
    from sockeye_like.tasks.translation.stored import StoredModel

    output = Path(config.output).resolve()
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"--output {config.output} is not empty. Delete it, or choose another.")
    with Logs(config):
        stored = StoredModel.read(Path(config.model), config.checkpoint)
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            # The folder appears whole or not at all.
            with tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent) as temporary:
                whole = Path(temporary, "model")
                whole.mkdir()
                write_ctranslate2(stored, whole, config.dtype)
                whole.replace(output)
        except OSError as error:
            raise UserError(f"--output: cannot write {config.output}: {error.strerror}.") from error
        logger.info("Wrote a CTranslate2 model in %s to %s.", config.dtype, config.output)


def main(words: Sequence[str] | None = None) -> None:
    run_command(_export, words)


if __name__ == "__main__":
    main()
