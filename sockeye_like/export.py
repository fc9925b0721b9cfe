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
    from sockeye_like.data.text.splitters import SUBWORD_MODEL_NAME, Subwords
    from sockeye_like.models.convert.ctranslate2 import write_ctranslate2
    from sockeye_like.runtime.logs import Logs
    from sockeye_like.tasks.translation.model_folder import StoredModel

    output = Path(settings.output).resolve()
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"--output {settings.output} is not empty. Delete it, or choose another.")
    with Logs(settings):
        stored = StoredModel.read(Path(settings.model), settings.checkpoint)
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            # The folder appears whole or not at all.
            with tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent) as temporary:
                whole = Path(temporary, "model")
                whole.mkdir()
                tokens, target = [side.vocabulary.tokens for side in stored.tokenizers], stored.tokenizers.target
                write_ctranslate2(stored.model, tokens, whole, settings.dtype, target.vocabulary.banned)
                if isinstance(target.splitter, Subwords):
                    (whole / SUBWORD_MODEL_NAME).write_bytes(target.splitter.model)
                whole.replace(output)
        except OSError as error:
            raise UserError(f"--output: cannot write {settings.output}: {error.strerror}.") from error
        logger.info("Wrote a CTranslate2 model in %s to %s.", settings.dtype, settings.output)


def main(words: Sequence[str] | None = None) -> None:
    run_command(_export, words)


if __name__ == "__main__":
    main()
