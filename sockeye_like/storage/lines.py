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
from typing import IO, TypeVar, cast

from sockeye_like.core.errors import UserError
from sockeye_like.storage.outputs import compressed_opener

MAX_LINE_CHARACTERS = 1_000_000
LINES_NAMED = 5
_BLOCK_BYTES = 2**16
#: Bytes that tell nothing about a file's encoding
_PLAIN_ASCII = bytes([*range(9, 14), *range(32, 127)])
#: The encodings that show in the bytes themselves
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
_CR_ALONE = "its lines end in CR alone. Save it with LF or CR LF."
_PAUSE_SECONDS = 0.005

# Decoding runs ahead of reading, so bad bytes are marked, and reported when their line comes up.
# No valid text holds a lone surrogate.
_UNDECODABLE = "\udfff"
_MARK_ERRORS = "sockeye_like.mark"
codecs.register_error(_MARK_ERRORS, lambda error: (_UNDECODABLE, error.end))

Item = TypeVar("Item")


def split_tokens(line: str) -> list[str]:
    """The one splitting rule: at every run of Unicode white space, tabs and no-break spaces included."""
    return line.split()


def is_blank(line: str) -> bool:
    return not line or line.isspace()


def describe_lines(count: int, reason: str, first_lines: Sequence[int]) -> str:
    """A phrase such as ``7 with a blank side (lines 2, 3, 5, 8, 13, ...)``."""
    shown = [*map(str, first_lines[:LINES_NAMED]), *(["..."] if count > LINES_NAMED else [])]
    return f"{count:,} {reason} ({'lines' if count > 1 else 'line'} {', '.join(shown)})"


class LineCount:
    """Counts lines, and keeps the numbers of those that a message names."""

    def __init__(self) -> None:
        self.count, self._first = 0, list[int]()

    def add(self, line: int) -> None:
        self.count, self._first = self.count + 1, [*self._first, line][:LINES_NAMED]

    def describe(self, reason: str) -> str:
        return describe_lines(self.count, reason, self._first)


def read_lines(path: str | None, encoding: str, copy: str | None = None) -> Iterator[str]:
    """The lines of a plain or compressed file, or of standard input, each as soon as it has arrived.

    `encoding` is for text that is neither UTF-8 nor marked UTF-16. The `copy` of a pipe is read in its place.
    """
    return itertools.chain.from_iterable(_blocks_of_lines(path, encoding, copy))


def read_entry_lines(path: str, encoding: str, copy: str | None = None) -> Iterator[str]:
    """The lines of a table or a list. They may all end in CR alone, but a mix would be misread, and is refused."""
    lines = itertools.chain.from_iterable(_blocks_of_lines(path, encoding, copy, takes_cr=True))
    for first in itertools.islice(lines, 1):
        if "\r" in first.strip():
            raise UserError(f"{path}: {_CR_ALONE}")
        yield first
    yield from lines


def read_text_blocks(path: str, encoding: str, copy: str | None = None) -> Iterator[str]:
    """The decoded text in blocks, for formats without lines, such as XML."""
    with _explaining_undecodable(path, encoding), explaining_unreadable(path), open_bytes(path, copy) as binary:
        line = 1
        for text, codec in _decoded(cast(io.BufferedIOBase, binary), encoding):
            if _is_not_text(text):
                number, bad = next(pair for pair in enumerate(text.split("\n"), line) if _is_not_text(pair[1]))
                raise UserError(f"{path}, line {number}: {_problem(bad, codec, encoding)}")
            line += text.count("\n")
            yield text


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


def in_chunks(items: Iterator[Item], size: int) -> Iterator[list[Item]]:
    while chunk := list(itertools.islice(items, size)):
        yield chunk


def as_they_come(lines: Iterator[Item], size: int) -> Iterator[list[Item]]:
    """Chunks from a pipe or a terminal. One also ends where the writer pauses, as it may be waiting for the answer."""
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


def _blocks_of_lines(path: str | None, encoding: str, copy: str | None, takes_cr: bool = False) -> Iterator[list[str]]:
    """The lines of each block, checked. Checking a block at once is several times faster than checking each line."""
    name, done, is_file = path or "standard input", 0, bool(path and os.path.isfile(copy or path))
    with _explaining_undecodable(name, encoding), explaining_unreadable(name, lambda: f" (after line {done})"):
        for text, codec in _whole_lines(path, encoding, copy, takes_cr):
            *ended, rest = text.split("\n")
            lines = [line.rstrip("\r") for line in ended] if "\r" in text else ended
            lines = [*lines, rest] if rest else lines
            begins_with_cr = not done and "\r" in lines[0].strip()
            if begins_with_cr and (not ended or (is_file and _is_one_line(name, encoding, copy))):
                raise UserError(f"{name}: {_CR_ALONE}")
            good = lines
            # Only a line that began in an earlier block can be too long.
            if len(lines[0]) > MAX_LINE_CHARACTERS or _is_not_text(text):
                good = list(itertools.takewhile(lambda line: not _is_bad(line), lines))
            yield [line.replace("\ufeff", "") for line in good] if "\ufeff" in text else good
            done += len(good)
            if good is not lines:
                raise UserError(f"{name}, line {done + 1}: {_problem(lines[len(good)], codec, encoding)}")


@contextlib.contextmanager
def _explaining_undecodable(name: str, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{name} is not {encoding} text ({error}). Name its encoding with --encoding.") from error


def _whole_lines(
    path: str | None, encoding: str, copy: str | None, takes_cr: bool = False
) -> Iterator[tuple[str, str]]:
    """Blocks of text and their codec. Each ends with a line, or once that line is too long.

    With `takes_cr`, CR ends a line too if most lines of the first block end so, as in Excel's "CSV (Macintosh)".
    """
    rest, codec, newlines = "", encoding, io.IncrementalNewlineDecoder(None, translate=True)
    with open(sys.stdin.fileno(), "rb", closefd=False) if path is None else open_bytes(path, copy) as binary:
        for number, (text, codec) in enumerate(_decoded(cast(io.BufferedIOBase, binary), encoding)):
            takes_cr = takes_cr and (number > 0 or text.count("\r") > 2 * text.count("\n"))
            lines, newline, rest = (rest + (newlines.decode(text) if takes_cr else text)).rpartition("\n")
            if newline:
                yield lines + newline, codec
            if len(rest) > MAX_LINE_CHARACTERS + 1:
                break
    if rest:
        yield rest, codec


def _decoded(binary: io.BufferedIOBase, encoding: str) -> Iterator[tuple[str, str]]:
    """Text as it arrives, and its codec, which is chosen at the first block that is more than plain ASCII."""
    blocks = iter(lambda: binary.read1(_BLOCK_BYTES), b"")
    for block in blocks:
        if not block.translate(None, _PLAIN_ASCII):
            yield block.decode(), encoding
            continue
        # In UTF-16, a NUL may follow the LF, and the writer of a pipe may then be waiting.
        block += b"" if block.endswith((b"\n", b"\n\0")) else binary.readline(_BLOCK_BYTES // 2)
        codec = _codec_of(block, encoding)
        for text in codecs.iterdecode(itertools.chain([block], blocks), codec, _MARK_ERRORS):
            yield text, codec


def _codec_of(sample: bytes, encoding: str) -> str:
    # Importing it takes longer than reading most files.
    import chardet

    guess = chardet.detect(sample, include_encodings=_UNICODE, no_match_encoding="utf-8")
    return guess["encoding"].lower() if guess["encoding"] and guess["confidence"] > 0.5 else encoding


def _is_one_line(path: str, encoding: str, copy: str | None) -> bool:
    """Blank lines after the first do not count, since an editor may have added a final LF."""
    lines = (line for text, _ in _whole_lines(path, encoding, copy) for line in text.split("\n"))
    return all(map(is_blank, itertools.islice(lines, 1, None)))


def _is_not_text(text: str) -> bool:
    return _UNDECODABLE in text or "\0" in text


def _is_bad(line: str) -> bool:
    return _is_not_text(line) or len(line) > MAX_LINE_CHARACTERS


def _problem(line: str, codec: str, encoding: str) -> str:
    if not _is_not_text(line):
        return f"longer than {MAX_LINE_CHARACTERS:,} characters, the limit for a line. Only LF ends a line."
    if _UNDECODABLE in line and codecs.lookup(codec) != codecs.lookup(encoding):
        return f"this is not {codec} text, though the file begins as such. Save all of it as UTF-8."
    cause = f"this is not {codec} text" if _UNDECODABLE in line else "text cannot hold a NUL character"
    return (
        f"{cause}. Save it as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16-le. "
        "The name of a compressed file must end in .gz, .bz2, .xz or .zst."
    )
