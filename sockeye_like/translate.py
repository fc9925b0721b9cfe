"""The translate command."""

import contextlib
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.config.reading import input_paths, read_config
from sockeye_like.config.translate import TranslateConfig
from sockeye_like.errors import UserError
from sockeye_like.process import environment, keep_freed_memory, run_command

logger = logging.getLogger("sockeye_like.translate")


def _translate(words: list[str]) -> None:
    config = read_config(TranslateConfig, "translate", words)
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(config.env))
        from sockeye_like.devices import choose_device, using_device
        from sockeye_like.logs import Logs
        from sockeye_like.streams import check_not_an_input, progress_bar, writing_lines
        from sockeye_like.tasks.translation.opening import open_translator
        from sockeye_like.tasks.translation.streaming import input_rows, translate_lines

        logs = stack.enter_context(Logs(config))
        device = choose_device(config)
        stack.enter_context(using_device(device, config.tf32, config.threads))
        translator = open_translator(config, device)
        if len(config.input_factors) not in (0, wanted := translator.codec.factor_counts[0]):
            raise UserError(
                f"The model has {wanted} source factors, but --input-factors gives {len(config.input_factors)}."
            )
        # Counting a file's lines also finds its faults, before any output is replaced.
        is_file = config.input and os.path.isfile(config.input)
        total = sum(1 for _ in input_rows(config)) if is_file else None
        check_not_an_input(config.output or "", input_paths(config))
        write = stack.enter_context(writing_lines(config.output))
        logs.write_to(Path(f"{config.output}.log") if config.output and os.path.isfile(config.output) else None)

        start = time.perf_counter()
        with progress_bar(total, config.quiet, config.output) as bar:
            done, faulty = translate_lines(translator, config, write, lambda count: bar.update(count - bar.n))
        logger.info("Translated %d lines in %.2f s on %s.", done, time.perf_counter() - start, device)
        if faulty:
            raise UserError(f"{faulty} of the {done} lines could not be understood, and their translations are blank.")


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    run_command(_translate, words)


if __name__ == "__main__":
    main()
