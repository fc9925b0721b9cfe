"""The export command."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.config.reading import read_settings
from sockeye_like.core.errors import UserError
from sockeye_like.runtime.process import run_command
from sockeye_like.tasks.translation.inference_options import ExportSettings

logger = logging.getLogger("sockeye_like.export")


def _export(words: list[str]) -> None:
    settings = read_settings(ExportSettings, "export", words)
    from sockeye_like.runtime.logs import Logs
    from sockeye_like.tasks.table import task_of_any

    output = Path(settings.output).resolve()
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"--output {settings.output} is not empty. Delete it, or choose another.")
    with Logs(settings):
        if not (exportable := task_of_any(settings.model).exportable):
            raise UserError(f"{settings.model} is of a kind that cannot be exported.")
        loaded = exportable(settings.model, settings.languages, settings.checkpoint)
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            # The folder appears whole or not at all.
            with tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent) as temporary:
                whole = Path(temporary, "model")
                whole.mkdir()
                if settings.format == "transformers":
                    loaded.write_transformers(whole, settings.dtype)
                else:
                    loaded.write_ctranslate2(whole, settings.dtype, for_export=True)
                if settings.restrict_lexicon:
                    from sockeye_like.tasks.translation.lexicons import export_lexicon

                    export_lexicon(settings, loaded, whole)
                whole.replace(output)
        except OSError as error:
            raise UserError(f"--output: cannot write {settings.output}: {error.strerror}.") from error
        program = {"ctranslate2": "CTranslate2", "transformers": "transformers"}[settings.format]
        logger.info("Wrote a %s model in %s to %s.", program, settings.dtype, settings.output)
        for line in loaded.usage():
            logger.info("%s", line)


def main(words: Sequence[str] | None = None) -> None:
    run_command(_export, words)


if __name__ == "__main__":
    main()
