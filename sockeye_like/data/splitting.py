"""Splitting parallel text into tokens, a chunk at a time and in several processes if asked."""

import collections
import itertools
import multiprocessing
import signal
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult

import numpy as np

from sockeye_like.data.corpus import Integers
from sockeye_like.data.tokenizers import Tokenizer

_CHUNK_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class SplitLines:
    """One side of a chunk. Tokens are numbered within the chunk, since no vocabulary exists yet."""

    types: list[str]
    #: Each token's place in `types`
    numbers: Integers
    lengths: Integers


SplitChunk = tuple[SplitLines, SplitLines]


def numbering() -> "collections.defaultdict[str, int]":
    """A dict that gives each new key the next number."""
    return collections.defaultdict(itertools.count().__next__)


def split_pairs(pairs: Iterable[tuple[str, str]], tokenizer: Tokenizer, processes: int = 1) -> Iterator[SplitChunk]:
    chunks = _chunks(pairs)
    if processes == 1:
        yield from (_split_chunk(tokenizer, chunk) for chunk in chunks)
        return
    # Pool.imap would read the whole text ahead of the workers.
    pending: collections.deque[AsyncResult[SplitChunk]] = collections.deque()
    with multiprocessing.get_context("spawn").Pool(processes, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        for chunk in chunks:
            pending.append(pool.apply_async(_split_chunk, (tokenizer, chunk)))
            if len(pending) > 2 * processes:
                yield pending.popleft().get()
        while pending:
            yield pending.popleft().get()


def _chunks(pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[list[str], list[str]]]:
    sources: list[str] = []
    targets: list[str] = []
    size = 0
    for source, target in pairs:
        sources.append(source)
        targets.append(target)
        size += len(source) + len(target) + 2
        if size >= _CHUNK_CHARACTERS:
            yield sources, targets
            sources, targets, size = [], [], 0
    if sources:
        yield sources, targets


def _split_chunk(tokenizer: Tokenizer, chunk: tuple[list[str], list[str]]) -> SplitChunk:
    return _split_lines(tokenizer, chunk[0]), _split_lines(tokenizer, chunk[1])


def _split_lines(tokenizer: Tokenizer, lines: Sequence[str]) -> SplitLines:
    tokens: list[str] = []
    lengths = []
    for line in map(tokenizer.split, lines):
        tokens += line
        lengths.append(len(line))
    number_of = numbering()
    numbers = np.fromiter(map(number_of.__getitem__, tokens), np.int32, len(tokens))
    return SplitLines(list(number_of), numbers, np.array(lengths, np.int32))
