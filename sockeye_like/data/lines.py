"""The one reader of text, line by line or in chunks. Only LF ends a line; a CR before it and byte order marks go."""

import codecs
import contextlib
import io
import itertools
import lzma
import os
import queue
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TypeVar

from sockeye_like.core.errors import UserError
from sockeye_like.runtime.output import compressed_opener

MAX_LINE_CHARACTERS = 1_000_000
LINES_NAMED = 5
_BLOCK_CHARACTERS = 2**15
_CR_ALONE = "its lines end in CR alone. Save it with LF or CR LF."


# Decoding runs ahead of reading, so bad bytes are marked, and reported when their line comes up.
# No valid text holds a lone surrogate.
_UNDECODABLE = "\udfff"
_MARK_ERRORS = "sockeye_like.mark"
codecs.register_error(_MARK_ERRORS, lambda error: (_UNDECODABLE, error.end))


def split_tokens(line: str) -> list[str]:
    """The one splitting rule: at every run of Unicode white space, tabs and no-break spaces included."""
    return line.split()


def is_blank(line: str) -> bool:
    return not line or line.isspace()


def describe_lines(count: int, reason: str, first_lines: Sequence[int]) -> str:
    """Such as ``7 with a blank side (lines 2, 3, 5, 8, 13, ...)``."""
    shown = [*map(str, first_lines[:LINES_NAMED]), *(["..."] if count > LINES_NAMED else [])]
    return f"{count:,} {reason} ({'lines' if count > 1 else 'line'} {', '.join(shown)})"


def read_lines(path: str | None, encoding: str, copy: str | None = None) -> Iterator[str]:
    """The lines of a plain or compressed file, or of standard input, each as soon as it has arrived.

    The `copy` of a pipe is read in its place.
    """
    return itertools.chain.from_iterable(_blocks_of_lines(path, encoding, copy))


def _blocks_of_lines(path: str | None, encoding: str, copy: str | None) -> Iterator[list[str]]:
    """Checking a block at once is several times faster. The writer of a pipe may be waiting, so it gets no blocks."""
    name, done = path or "standard input", 0
    ahead = _BLOCK_CHARACTERS if path and os.path.isfile(copy or path) else 0
    try:
        with explaining_unreadable(name, lambda: f" (after line {done})"), _open(path, encoding, copy) as file:
            while text := file.read(ahead) + file.readline(MAX_LINE_CHARACTERS + 2):
                *ended, rest = text.split("\n")
                lines = [line.rstrip("\r") for line in ended] if "\r" in text else ended
                lines = [*lines, rest] if rest else lines
                begins_with_cr = not done and "\r" in lines[0].strip()
                if begins_with_cr and (not ended or (ahead and _is_one_line(name, encoding, copy))):
                    raise UserError(f"{name}: {_CR_ALONE}")
                good = lines
                if len(lines[-1]) > MAX_LINE_CHARACTERS or _is_not_text(text):
                    good = list(itertools.takewhile(lambda line: not _problem(line, encoding), lines))
                yield [line.replace("\ufeff", "") for line in good] if "\ufeff" in text else good
                done += len(good)
                if good is not lines:
                    raise UserError(f"{name}, line {done + 1}: {_problem(lines[len(good)], encoding)}")
    except UnicodeError as error:
        raise UserError(f"{name} is not {encoding} text ({error}). Name its encoding with --encoding.") from error


def read_entry_lines(path: str, encoding: str, copy: str | None = None) -> Iterator[str]:
    """For a table or a list. With CR alone between its entries, it would be misread as one."""
    lines = read_lines(path, encoding, copy)
    for first in itertools.islice(lines, 1):
        if "\r" in first.strip():
            raise UserError(f"{path}: {_CR_ALONE}")
        yield first
    yield from lines


def open_bytes(path: str, copy: str | None = None) -> IO[bytes]:
    content: IO[bytes] = (compressed_opener(path) or open)(copy or path, "rb")
    return content


@contextlib.contextmanager
def explaining_unreadable(name: str, place: Callable[[], str] = str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # zstd's error has a module that may not be installed.
        if not (
            isinstance(error, OSError | EOFError | zlib.error | lzma.LZMAError) or type(error).__name__ == "ZstdError"
        ):
            raise
        if reason := getattr(error, "strerror", None):
            raise UserError(f"Cannot read {name}: {reason}.") from error
        raise UserError(
            f"{name} is damaged or is not what its ending says: {error}{place()}. Copy it again."
        ) from error


def _is_one_line(path: str, encoding: str, copy: str | None) -> bool:
    """An editor may have put one LF at the very end."""
    with _open(path, encoding, copy) as file:
        return all(is_blank(line) for line in itertools.islice(file, 1, None))


def _open(path: str | None, encoding: str, copy: str | None) -> IO[str]:
    binary = open(sys.stdin.fileno(), "rb", closefd=False) if path is None else open_bytes(path, copy)  # noqa: SIM115
    return io.TextIOWrapper(binary, encoding, errors=_MARK_ERRORS, newline="\n")


def _is_not_text(text: str) -> bool:
    return _UNDECODABLE in text or "\0" in text


def _problem(line: str, encoding: str) -> str | None:
    if _is_not_text(line):
        cause = f"this is not {encoding} text" if _UNDECODABLE in line else "text cannot hold a NUL character"
        return (
            f"{cause}. Save it as UTF-8, or name the encoding of all input with --encoding, such as cp1252 or utf-16. "
            "The name of a compressed file must end in .gz, .bz2, .xz or .zst."
        )
    if len(line) > MAX_LINE_CHARACTERS:
        return f"longer than {MAX_LINE_CHARACTERS:,} characters, the limit for a line. Only LF ends a line."
    return None


Item = TypeVar("Item")

_PAUSE_SECONDS = 0.05


def in_chunks(items: Iterator[Item], size: int) -> Iterator[list[Item]]:
    while chunk := list(itertools.islice(items, size)):
        yield chunk


def as_they_come(lines: Iterator[Item], size: int) -> Iterator[list[Item]]:
    """For a pipe or a terminal: a chunk also ends where the writer pauses, since it may be waiting for the answer."""
    arrived: queue.Queue[Item | Exception | None] = queue.Queue(size)

    def read() -> None:
        try:
            for line in lines:
                arrived.put(line)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    chunk: list[Item] = []
    while True:
        try:
            item = arrived.get(timeout=_PAUSE_SECONDS if chunk else None)
        except queue.Empty:
            yield chunk
            chunk = []
            continue
        if item is None or isinstance(item, Exception):
            break
        chunk.append(item)
        if len(chunk) == size:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
    if item:
        raise item
