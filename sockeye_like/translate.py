"""The translate command."""

import contextlib
import itertools
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from sockeye_like.config.reading import read_config
from sockeye_like.config.translate import TranslateConfig
from sockeye_like.errors import UserError
from sockeye_like.process import environment, keep_freed_memory, run_command

logger = logging.getLogger("sockeye_like.translate")

_BATCHES_IN_A_CHUNK = 500


def _translate(words: list[str]) -> None:
    config = read_config(TranslateConfig, "translate", words)
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(config.env))
        from sockeye_like.data.text import read_lines
        from sockeye_like.devices import choose_device, using_device
        from sockeye_like.logs import Logs
        from sockeye_like.tasks.translation.translator import Translator

        logs = stack.enter_context(Logs(config))
        for note in config.notes():
            logger.info("%s", note)
        device = choose_device(config)
        stack.enter_context(using_device(device, config.tf32, config.threads))
        translator = Translator.read(Path(config.models[0]), next(iter(config.checkpoints), None), device)
        output = stack.enter_context(_writing(config))
        logs.write_to(Path(f"{config.output}.log") if config.output and os.path.isfile(config.output) else None)

        lines = read_lines(config.input, config.encoding)
        chunk_size = config.chunk_size or (1 if config.batch_size == 1 else _BATCHES_IN_A_CHUNK * config.batch_size)
        done, start = 0, time.perf_counter()
        while chunk := list(itertools.islice(lines, chunk_size)):
            translations = translator.translate(chunk, config, first_line=done + 1)
            output.write("".join(f"{line}\n" for line in translations).encode())
            output.flush()
            done += len(chunk)
        logger.info("Translated %d lines in %.1f s on %s.", done, time.perf_counter() - start, device)


@contextlib.contextmanager
def _writing(config: TranslateConfig) -> Iterator[BinaryIO]:
    if not config.output:
        yield sys.stdout.buffer
        return
    if config.input and os.path.exists(config.output) and os.path.samefile(config.input, config.output):
        raise UserError(f"--output {config.output} is the input file, which would be lost. Choose another.")
    try:
        file = open(config.output, "wb")  # noqa: SIM115
    except OSError as error:
        raise UserError(f"--output: cannot write {config.output}: {error.strerror}.") from error
    with file:
        yield file


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    run_command(_translate, words)


if __name__ == "__main__":
    main()
