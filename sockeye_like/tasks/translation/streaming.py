"""Translating a file or a pipe of any length, one result for each line and in order."""

import functools
import logging
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from sockeye_like.config.translate import TranslateConfig
from sockeye_like.data.chunks import as_they_come, in_chunks
from sockeye_like.data.parallel_text import ParallelText, Row
from sockeye_like.data.text import read_lines
from sockeye_like.tasks.translation.line_formats import format_line, parse_line
from sockeye_like.tasks.translation.translator import Translator

logger = logging.getLogger(__name__)

_BATCHES_IN_A_CHUNK = 500


def input_rows(config: TranslateConfig) -> Iterator[Row]:
    if config.input and config.input_factors:
        return ParallelText(config.input, "", config.encoding, config.input_factors).rows()
    return ((line,) for line in read_lines(config.input, config.encoding))


def translate_lines(
    translator: Translator,
    config: TranslateConfig,
    write: Callable[[Iterable[str]], None],
    show_progress: Callable[[int], object],
) -> tuple[int, int]:
    """Returns how many lines there were, and how many of them could not be understood."""
    size = config.chunk_size or (1 if config.batch_size == 1 else _BATCHES_IN_A_CHUNK * config.batch_size)
    can_pause = size > 1 and not stat.S_ISREG(os.stat(config.input or sys.stdin.fileno()).st_mode)
    texts = input_rows(config)
    output_type = "json" if config.nbest_size > 1 else config.output_type
    done = faulty = 0

    def show_share(lines: int, share: float) -> None:
        show_progress(done + int(share * lines))

    for chunk in as_they_come(texts, size) if can_pause else in_chunks(texts, size):
        lines = [
            parse_line(row[0], row[2:], number, config.json_input, translator.shape)
            for number, row in enumerate(chunk, done + 1)
        ]
        for line in (line for line in lines if line.fault):
            logger.warning("%s, line %d: %s.", config.input or "Standard input", line.request.line, line.fault)
            faulty += 1
        start, requests = time.perf_counter(), [line.request for line in lines]
        found = translator.translate(requests, config, after_each_batch=functools.partial(show_share, len(lines)))
        seconds = (time.perf_counter() - start) / len(lines)
        write(format_line(output_type, *pair, config.nbest_size, seconds) for pair in zip(lines, found, strict=True))
        done += len(lines)
        show_progress(done)
    return done, faulty
