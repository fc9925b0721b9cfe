"""The vocab command."""

import collections
import functools
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

from sockeye_like.cli.options import VocabSettings
from sockeye_like.config.reading import read_settings
from sockeye_like.core.errors import UserError
from sockeye_like.process.lifecycle import run_command
from sockeye_like.storage.output_guard import OutputGuard

logger = logging.getLogger(__name__)


def _vocab(words: list[str]) -> None:
    settings = read_settings(VocabSettings, "vocab", words)
    from sockeye_like.data.text.encoding import count_tokens
    from sockeye_like.process.logs import Logs
    from sockeye_like.storage.outputs import writing_bytes
    from sockeye_like.tokenizers.vocabulary import Vocabulary

    guard = OutputGuard(settings)
    count, counts = functools.partial(count_tokens, encoding=settings.encoding), collections.Counter[str]()
    # Another process may not be able to open a pipe.
    processes = min(settings.max_processes, len(settings.inputs)) if all(map(os.path.isfile, settings.inputs)) else 1
    with Logs(settings) as logs, ProcessPoolExecutor(processes) as pool:
        for own in (pool.map if processes > 1 else map)(count, settings.inputs):
            counts.update(own)
        if not counts:
            raise UserError(f"There is no token in {', '.join(settings.inputs)}.")
        limits = settings.num_words[0], settings.word_min_count[0], settings.pad_vocab_to_multiple_of
        vocabulary = Vocabulary.from_counts(counts, *limits)
        with writing_bytes(settings.output, "--output") as write:
            write(vocabulary.to_json())
        logs.write_beside(settings.output, guard)
        message = "Wrote %d entries to %s. The text has %d different tokens."
        logger.info(message, len(vocabulary), settings.output, len(counts))


def main(words: Sequence[str] | None = None) -> None:
    run_command(_vocab, words)
