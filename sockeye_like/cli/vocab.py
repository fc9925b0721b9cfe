"""The vocab command."""

import collections
import functools
import logging
import os
from concurrent.futures import ProcessPoolExecutor

from sockeye_like.cli import Invocation
from sockeye_like.cli.options import VocabSettings
from sockeye_like.core.errors import UserError
from sockeye_like.data.text.encoding import count_tokens
from sockeye_like.storage.outputs import writing_bytes
from sockeye_like.tokenizers.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def run(settings: VocabSettings, invocation: Invocation) -> None:
    count, counts = functools.partial(count_tokens, encoding=settings.encoding), collections.Counter[str]()
    # Another process may not be able to open a pipe.
    processes = min(settings.max_processes, len(settings.inputs)) if all(map(os.path.isfile, settings.inputs)) else 1
    with ProcessPoolExecutor(processes) as pool:
        for file_counts in (pool.map if processes > 1 else map)(count, settings.inputs):
            counts.update(file_counts)
        if not counts:
            raise UserError(f"There is no token in {', '.join(settings.inputs)}.")
        limits = settings.num_words[0], settings.word_min_count[0], settings.pad_vocab_to_multiple_of
        vocabulary = Vocabulary.from_counts(counts, *limits)
        with writing_bytes(settings.output, "--output") as write:
            write(vocabulary.to_json())
        invocation.logs.write_beside(settings.output, invocation.guard)
        message = "Wrote %d entries to %s. The text has %d different tokens."
        logger.info(message, len(vocabulary), settings.output, len(counts))
