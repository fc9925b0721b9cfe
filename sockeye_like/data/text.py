"""The one reader of text. Only LF ends a line; a CR before it and byte order marks are dropped."""

import bz2
import codecs
import functools
import gzip
import hashlib
import io
import itertools
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from sockeye_like.errors import UserError

MAX_LINE_CHARACTERS = 1_000_000

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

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


def read_lines(path: str | None, encoding: str) -> Iterator[str]:
    """The lines of a plain or compressed file, or of standard input, each as soon as it has arrived."""
    name = path or "standard input"
    number = 0
    try:
        with _open(path, encoding) as file:
            while line := file.readline(MAX_LINE_CHARACTERS + 2):
                number += 1
                line = line.rstrip("\r\n") if line[-1] == "\n" else line
                if len(line) > MAX_LINE_CHARACTERS or _UNDECODABLE in line or "\0" in line:
                    raise UserError(f"{name}, line {number}: {_fault(line, encoding)}")
                yield line.replace("\ufeff", "")
    except UnicodeError as error:
        raise UserError(f"{name} is not {encoding} text ({error}). Name its encoding with --encoding.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if reason := getattr(error, "strerror", None):
            raise UserError(f"Cannot read {name}: {reason}.") from error
        raise UserError(
            f"{name} is damaged or is not what its ending says: {error} (after line {number}). Copy it again."
        ) from error


def read_entry_lines(path: str, encoding: str) -> Iterator[str]:
    """For a table or a list. With CR alone between its entries, it would be misread as one."""
    lines = read_lines(path, encoding)
    for first in itertools.islice(lines, 1):
        if "\r" in first.strip():
            raise UserError(f"{path}: its lines end in CR alone. Save it with LF or CR LF.")
        yield first
    yield from lines


def _open(path: str | None, encoding: str) -> IO[str]:
    if path is None:
        binary = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
    else:
        binary = _OPENERS.get(os.path.splitext(path)[1].lower(), open)(path, "rb")
    return io.TextIOWrapper(binary, encoding, errors=_MARK_ERRORS, newline="\n")


def _fault(line: str, encoding: str) -> str:
    if _UNDECODABLE in line or "\0" in line:
        cause = f"this is not {encoding} text" if _UNDECODABLE in line else "text cannot hold a NUL character"
        return (
            f"{cause}. Name the file's encoding with --encoding, such as cp1252 or utf-16. "
            "The name of a compressed file must end in .gz, .bz2 or .xz."
        )
    return f"longer than {MAX_LINE_CHARACTERS:,} characters, the limit for a line. Only LF ends a line."


@dataclass(frozen=True)
class ParallelText:
    source: str
    target: str
    encoding: str

    def pairs(self) -> Iterator[tuple[str, str]]:
        """Line by line. Blank lines at the end of one file are no reason to refuse it."""
        sources, targets = read_lines(self.source, self.encoding), read_lines(self.target, self.encoding)
        for paired, (source, target) in enumerate(itertools.zip_longest(sources, targets)):
            if source is None or target is None:
                self._check_surplus(paired, [source, target], [sources, targets])
                return
            yield source, target

    def _check_surplus(self, paired: int, heads: list[str | None], tails: list[Iterator[str]]) -> None:
        counts, all_blank = [paired, paired], True
        for side, (head, tail) in enumerate(zip(heads, tails, strict=True)):
            if head is not None:
                for line in itertools.chain([head], tail):
                    counts[side] += 1
                    all_blank &= is_blank(line)
        if not all_blank:
            raise UserError(
                f"{self.source} has {counts[0]} lines, but {self.target} has {counts[1]}. "
                "They must match line for line. Only LF ends a line."
            )

    @functools.cached_property
    def fingerprint(self) -> "Fingerprint":
        """Reads and checks all of it. How the text was saved makes no difference."""
        for path in (self.source, self.target):
            if os.path.exists(path) and not os.path.isfile(path):
                raise UserError(f"{path} is read more than once, so it must be a file, not a pipe. It may be .gz.")
        digest = hashlib.sha256()
        lines = 0
        for number, (source, target) in enumerate(self.pairs(), 1):
            if not (is_blank(source) or is_blank(target)):
                digest.update(f"{source.strip()}\n{target.strip()}\n".encode())
                lines = number
        if not lines:
            raise UserError(f"{self.source} and {self.target} hold no line with text on both sides.")
        return Fingerprint(lines, digest.hexdigest()[:16])


@dataclass(frozen=True)
class Fingerprint:
    lines: int
    digest: str

    def __str__(self) -> str:
        return f"{self.lines} lines with digest {self.digest}"
