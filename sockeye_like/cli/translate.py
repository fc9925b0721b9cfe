"""The translate command."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Sequence

from sockeye_like.cli.options import TranslateSettings
from sockeye_like.config.reading import read_settings
from sockeye_like.core.errors import UserError
from sockeye_like.process.lifecycle import environment, keep_freed_memory, run_command
from sockeye_like.storage.output_guard import OutputGuard

logger = logging.getLogger(__name__)


def _translate(words: list[str]) -> None:
    settings = read_settings(TranslateSettings, "translate", words)
    guard = OutputGuard(settings, [settings.input or sys.stdin, *settings.model.lexicons.values()])
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(settings.device.env))
        from sockeye_like.cli.file_sharing import SharedFileJob, file_job
        from sockeye_like.cli.translations import LineTranslator, chunk_size, input_rows
        from sockeye_like.inference.text.loading import open_translator
        from sockeye_like.inference.text.pipeline import Pipeline

        job = stack.enter_context(file_job(settings, words, guard, [settings.input, *settings.input_factors]))
        translator = open_translator(settings.model, job.device)
        if len(settings.input_factors) not in (0, wanted := translator.tokenizers.factor_counts[0]):
            raise UserError(
                f"The model has {wanted} source factors, but --input-factors gives {len(settings.input_factors)}."
            )
        pipeline = Pipeline(translator, settings.search, encoding=settings.encoding)
        # Counting a file's lines also finds its problems, before any output is replaced.
        is_file = settings.input and os.path.isfile(settings.input)
        total = sum(1 for _ in input_rows(settings)) if is_file else None
        job.logs.write_beside(settings.output, guard)

        size = chunk_size(settings, isinstance(job, SharedFileJob))
        can_pause = size > 1 and not os.path.isfile(settings.input or sys.stdin.fileno())
        start, work = time.perf_counter(), LineTranslator(pipeline, translator.shape, settings)
        done = job.run(input_rows(settings), total, size, work, settings.model, can_pause)
        pipeline.report(settings.input or "Standard input")
        logger.info("Translated %d lines in %.2f s on %s.", done.lines, time.perf_counter() - start, job.device)
        if failed := int(sum(done.sums)):
            raise UserError(f"{failed} of the {done.lines} lines could not be translated, and are blank in the output.")


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    run_command(_translate, words)
