"""Tokenizing parallel text a chunk at a time, in several processes if asked, and encoding a small text in memory."""

import collections
import functools
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.errors import RunFailed
from sockeye_like.data.corpus import Integers, ParallelCorpus, Sequences
from sockeye_like.data.prepared_folder import LENGTH_TYPE, START_TYPE
from sockeye_like.data.tables.formats import read_plain_lines
from sockeye_like.data.text.parallel_text import Row
from sockeye_like.data.text.prepared import Statistics
from sockeye_like.storage.files import sync
from sockeye_like.storage.lines import in_chunks, split_tokens
from sockeye_like.tokenizers.tokenizer import RowSplitter, Tokenizers
from sockeye_like.tokenizers.vocabulary import Vocabulary

_CHUNK_CHARACTERS = 2_000_000
#: The tokens of this many lines stay in the CPU's cache.
_LINES_AT_ONCE = 64
_BLOCK_TOKENS = 4_000_000

Result = TypeVar("Result")
Text = TypeVar("Text")


@dataclass(frozen=True)
class SplitLines:
    """One side of a chunk. Tokens are numbered within the chunk, since no vocabulary exists yet."""

    types: list[str]
    #: Each token's place in `types`
    numbers: Integers
    lengths: Integers

    def kept(self, keep: NDArray[np.bool_]) -> Integers:
        """The token numbers of the lines to `keep`."""
        return self.numbers[np.repeat(keep, self.lengths)]


#: For each side: its words, then each factor. The rejected targets, if there are any, are a third side.
SplitChunk = list[list[SplitLines]]


def numbering() -> "collections.defaultdict[str, int]":
    """A dict that gives each new key the next number."""
    return collections.defaultdict(itertools.count().__next__)


def split_rows(rows: Iterable[Row], splitter: RowSplitter, processes: int = 1) -> Iterator[SplitChunk]:
    return in_processes(functools.partial(_split_chunk, splitter), row_chunks(rows), processes)


def in_processes(work: Callable[[list[Row]], Result], chunks: Iterable[list[Row]], processes: int) -> Iterator[Result]:
    if processes == 1:
        yield from map(work, chunks)
        return
    # The executor's own map would read the whole text ahead of the workers.
    pending: collections.deque[Future[Result]] = collections.deque()
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start_worker)
    try:
        for chunk in chunks:
            pending.append(pool.submit(work, chunk))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenExecutor as error:
        raise RunFailed("A process was killed, perhaps for lack of memory. Lower --max-processes.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def row_chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    size = 0
    for some in in_chunks(iter(rows), _LINES_AT_ONCE):
        chunk += some
        size += sum(map(len, itertools.chain.from_iterable(some))) + 2 * len(some)
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def encode_rows(
    rows: Iterable[Row],
    tokenizers: Tokenizers,
    max_lengths: Sequence[int],
    is_tagged: bool = False,
    lines: Sequence[int] = (),
    has_rejected: bool = False,
) -> tuple[ParallelCorpus, Statistics]:
    """`lines` are the rows' numbers in their file, where they are not simply counted."""
    statistics = Statistics(list(max_lengths))
    sides = [*tokenizers.vocabularies, *tokenizers.vocabularies[1:] * has_rejected]
    ids, lengths = ([list[Integers]() for _ in sides] for _ in range(2))
    for chunk in split_rows(rows, tokenizers.row_splitter(is_tagged, has_rejected)):
        numbers = np.array(lines[statistics.seen :][: len(chunk[0][0].lengths)]) if lines else None
        keep = statistics.admit([side[0].lengths for side in chunk], numbers)
        for side, (columns, vocabularies) in enumerate(zip(chunk, sides, strict=True)):
            pairs = zip(columns, vocabularies, strict=True)
            encoded = [np.array(vocabulary.encode(part.types), np.int32)[part.kept(keep)] for part, vocabulary in pairs]
            ids[side].append(np.stack(encoded, 1))
            lengths[side].append(columns[0].lengths[keep])
            if side < len(statistics.unknown):
                statistics.unknown[side] += int((encoded[0] == vocabularies[0].special.unknown).sum())
    sequences = map(Sequences.from_lengths, map(np.concatenate, ids), map(np.concatenate, lengths))
    return ParallelCorpus(*sequences), statistics


def id_type(vocabularies: Sequence[Vocabulary]) -> str:
    return "<u2" if max(map(len, vocabularies)) <= 2**16 else "<i4"


class SideWriter:
    """Writes tokens under numbers of first appearance, and swaps those for ids once the vocabularies are known."""

    def __init__(self, folder: Path, name: str, columns: int, files: ExitStack) -> None:
        """`columns` counts the words and the factors."""
        files.callback((folder / f"{name}.numbers").unlink, missing_ok=True)
        self._starts, self._lengths, self._ids, self._numbers = (
            files.enter_context((folder / f"{name}.{array}").open("w+b"))
            for array in ("starts", "lengths", "ids", "numbers")
        )
        self._columns = [_Column() for _ in range(columns)]
        self._written = 0

    def add(self, columns: Sequence[SplitLines], keep: np.ndarray) -> None:
        lengths = columns[0].lengths[keep]
        numbers = [column.numbers(lines, keep) for column, lines in zip(self._columns, columns, strict=True)]
        self._numbers.write(np.stack(numbers, 1).tobytes())
        self._starts.write((self._written + np.cumsum(lengths) - lengths).astype(START_TYPE).tobytes())
        self._lengths.write(lengths.astype(LENGTH_TYPE).tobytes())
        self._written += int(lengths.sum())

    def counts(self) -> list[collections.Counter[str]]:
        pairs = (zip(column.number_of, column.counts.tolist(), strict=False) for column in self._columns)
        return [collections.Counter(dict(counts)) for counts in pairs]

    def finish(self, vocabularies: Sequence[Vocabulary]) -> int:
        """Returns how many words are unknown."""
        pairs = zip(vocabularies, self._columns, strict=True)
        id_tables = [
            np.array(vocabulary.encode(column.number_of), id_type(vocabularies)) for vocabulary, column in pairs
        ]
        unknown = 0
        self._numbers.seek(0)
        while block := self._numbers.read(4 * len(id_tables) * _BLOCK_TOKENS):
            numbers = np.frombuffer(block, np.int32).reshape(-1, len(id_tables))
            ids = [id_of[column] for id_of, column in zip(id_tables, numbers.T, strict=True)]
            unknown += int((ids[0] == vocabularies[0].special.unknown).sum())
            self._ids.write(np.stack(ids, 1).tobytes())
        for file in (self._ids, self._starts, self._lengths):
            sync(file)
        return unknown


def count_tokens(path: str, encoding: str) -> collections.Counter[str]:
    return collections.Counter(token for line in read_plain_lines(path, encoding) for token in split_tokens(line))


class _Column:
    def __init__(self) -> None:
        self.number_of = numbering()
        self.counts = np.zeros(0, np.int64)

    def numbers(self, lines: SplitLines, keep: np.ndarray) -> np.ndarray:
        number_of_type = np.fromiter(map(self.number_of.__getitem__, lines.types), np.int32, len(lines.types))
        if len(self.counts) < len(self.number_of):
            self.counts = np.pad(self.counts, (0, len(self.number_of)))
        # Dropped pairs count towards the vocabulary, as they do in Sockeye.
        self.counts[number_of_type] += np.bincount(lines.numbers, minlength=len(lines.types))
        return np.asarray(number_of_type[lines.kept(keep)])


def _start_worker() -> None:
    """Ctrl-C is for the parent to handle. If that is killed, an executor's worker would wait forever."""

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _split_chunk(splitter: RowSplitter, chunk: list[Row]) -> SplitChunk:
    lines, ((_, *source_factors), targets) = list(zip(*chunk, strict=True)), splitter.columns
    factors = (_split_lines(splitter.splitters[0].split, lines[column]) for column in source_factors)
    return [
        [_split_lines(splitter.split_source, chunk), *factors],
        [_split_lines(splitter.split_target, lines[column]) for column in targets],
        *([[_split_lines(splitter.split_rejected, chunk)]] if splitter.has_rejected else []),
    ]


def _split_lines(split: Callable[[Text], list[str]], lines: Sequence[Text]) -> SplitLines:
    number_of, numbers, lengths = numbering(), list[int](), list[int]()
    for some in in_chunks(map(split, lines), _LINES_AT_ONCE):
        numbers += map(number_of.__getitem__, itertools.chain.from_iterable(some))
        lengths += map(len, some)
    return SplitLines(list(number_of), np.fromiter(numbers, np.int32, len(numbers)), np.array(lengths, np.int32))
