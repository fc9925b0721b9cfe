"""The translate command."""

import contextlib
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.config.reading import input_paths, read_settings
from sockeye_like.core.errors import UserError
from sockeye_like.runtime.process import environment, keep_freed_memory, run_command
from sockeye_like.tasks.translation.inference_options import TranslateSettings

logger = logging.getLogger("sockeye_like.translate")


def _translate(words: list[str]) -> None:
    settings = read_settings(TranslateSettings, "translate", words)
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(settings.device.env))
        from sockeye_like.runtime.devices import choose_device, using_device
        from sockeye_like.runtime.logs import Logs
        from sockeye_like.runtime.output import check_not_an_input, progress_bar, writing_lines
        from sockeye_like.tasks.translation.inference import open_translator
        from sockeye_like.tasks.translation.lines import input_rows, translate_lines
        from sockeye_like.tasks.translation.pipeline import Pipeline

        logs = stack.enter_context(Logs(settings))
        device = choose_device(settings.device)
        stack.enter_context(using_device(device, settings.device.tf32, settings.device.threads))
        translator = open_translator(settings.model, device)
        if len(settings.input_factors) not in (0, wanted := translator.tokenizers.factor_counts[0]):
            raise UserError(
                f"The model has {wanted} source factors, but --input-factors gives {len(settings.input_factors)}."
            )
        pipeline = Pipeline(translator, settings.search, encoding=settings.encoding)
        # Counting a file's lines also finds its problems, before any output is replaced.
        is_file = settings.input and os.path.isfile(settings.input)
        total = sum(1 for _ in input_rows(settings)) if is_file else None
        check_not_an_input(settings.output or "", [*input_paths(settings), *settings.model.lexicons.values()])
        write = stack.enter_context(writing_lines(settings.output))
        logs.write_to(Path(f"{settings.output}.log") if settings.output and os.path.isfile(settings.output) else None)

        start = time.perf_counter()
        with progress_bar(total, settings.log.quiet, settings.output) as bar:
            done, failed = translate_lines(
                pipeline, translator.shape, settings, write, lambda count: bar.update(count - bar.n)
            )
        logger.info("Translated %d lines in %.2f s on %s.", done, time.perf_counter() - start, device)
        if failed:
            raise UserError(f"{failed} of the {done} lines could not be understood, and their translations are blank.")


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    run_command(_translate, words)


if __name__ == "__main__":
    main()
