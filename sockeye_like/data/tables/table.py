"""A file that is read as rows, and what a format's reader may ask of it."""

import codecs
import collections
import enum
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sockeye_like.core.errors import UserError
from sockeye_like.data.lines import LINES_NAMED, describe_lines, explaining_unreadable, open_bytes

#: The number of the line that a row begins on, and its cells
Row = tuple[int, Sequence[str]]
Rows = Iterator[Row]

HEAD_BYTES = 2**15


class Header(enum.IntEnum):
    """Whether a row names the columns."""

    NO = enum.auto()
    #: It does if no row like it stands above it.
    LIKELY = enum.auto()
    CERTAIN = enum.auto()


class Columns(Protocol):
    """Which columns are wanted."""

    @property
    def may_vary(self) -> bool:
        """Whether each record of JSON Lines may have other keys."""

    def rate_header(self, cells: Sequence[str]) -> Header: ...

    def choose(self, table: "Table", names: Sequence[str], is_ordered: bool = False) -> list[int]:
        """The places of the wanted columns. With `is_ordered`, the source may be known by coming first."""

    def choose_without_header(self, table: "Table", rows: Sequence[Sequence[str]], width: int) -> list[int]: ...

    def looks_wanted(self, name: str, chosen: Sequence[str]) -> bool:
        """Whether a column that was not chosen may have been meant."""


class Number(str):
    """A spreadsheet's number as it is shown, with its exact `value`. That of a time is in seconds."""

    value: float


@dataclass
class Table:
    """One reading of a file."""

    path: str
    encoding: str
    columns: Columns
    #: Where to read a pipe's content
    copy: str | None = None
    #: False for a run that began on a TMX file's text without its inline codes
    keeps_codes: bool = True
    #: What a row's number counts in messages
    unit: str = "line"
    #: The sheet of the current row, the names of its cells, and those of the columns that are not read
    sheet: str = ""
    names: Sequence[str] = ()
    unread: Sequence[str] = ()
    #: What has been left out or changed, in sentences
    notes: list[str] = field(default_factory=list)
    _counts: collections.Counter[str] = field(default_factory=collections.Counter)
    _first_lines: dict[str, list[int]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.path}, sheet {self.sheet!r}" if self.sheet else self.path

    def place(self, line: int) -> str:
        return f"{self.name}, {self.unit} {line}"

    def bad_row(self, line: int, problem: str) -> UserError:
        return UserError(f"{self.place(line)}: {problem}")

    def bad_columns(self, names: Sequence[str], problem: str) -> UserError:
        return UserError(f"{self.name} has the columns {quoted(names)}, {problem}")

    def choose(self, names: Sequence[str], is_ordered: bool = False) -> list[int]:
        places = self.columns.choose(self, names, is_ordered)
        self.names = [names[place] for place in places]
        self.unread = [name for place, name in enumerate(names) if name and place not in places]
        return places

    def leave_out(self, line: int, reason: str) -> None:
        self.count(line, f"left out as {reason}")

    def count(self, line: int, what: str) -> None:
        self._counts[what] += 1
        if self._counts[what] <= LINES_NAMED:
            self._first_lines.setdefault(what, []).append(line)

    def summary(self) -> str:
        counts = [describe_lines(count, what, self._first_lines[what]) for what, count in self._counts.items()]
        return "; ".join([*counts, *self.notes])

    def declared_encoding(self, pattern: bytes) -> str:
        """The one that the file names in the group of `pattern`. Unicode needs no name, and often has the wrong one."""
        found = re.search(pattern, head_of(self.path, self.copy))
        if not found or (name := found[1].decode()).lower().startswith("utf") or name == "CHARSET":
            return self.encoding
        try:
            "".encode(name)
        except (LookupError, UnicodeError):
            raise UserError(f"{self.path} declares the unknown encoding {name[:40]}. Export it as UTF-8.") from None
        return codecs.lookup(name).name


def head_of(path: str, copy: str | None) -> bytes:
    """The beginning of a file, without a byte order mark and UTF-16's zeros."""
    with explaining_unreadable(path), open_bytes(path, copy) as content:
        return content.read(HEAD_BYTES).lstrip(b"\xef\xbb\xbf\xff\xfe").replace(b"\0", b"")


def quoted(names: Sequence[str]) -> str:
    return ", ".join([*(repr(name[:40]) for name in names[:20]), *(["..."] if len(names) > 20 else [])])
