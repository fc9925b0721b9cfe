"""A file that is read as rows, and what a format's reader may ask of it."""

import codecs
import collections
import enum
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sockeye_like.core.errors import UserError
from sockeye_like.storage.lines import LINES_NAMED, describe_lines, explaining_unreadable, is_blank, open_bytes

#: The number of the line that a row begins on, and its cells
Row = tuple[int, Sequence[str]]
Rows = Iterator[Row]

HEAD_BYTES = 2**15
ROWS_SAMPLED = 100
#: Above a header there may be a title, and this many rows of details that are as wide as the table.
_MOST_DETAILS = 10


class Header(enum.IntEnum):
    """Whether a row names the columns."""

    NO = enum.auto()
    #: It is a header unless a row like it stands above it.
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
        """The encoding that the group of `pattern` finds. A declared Unicode encoding is often wrong, and ignored."""
        match = re.search(pattern, head_of(self.path, self.copy))
        if not match or (name := match[1].decode()).lower().startswith("utf") or name == "CHARSET":
            return self.encoding
        try:
            "".encode(name)
        except (LookupError, UnicodeError):
            raise UserError(f"{self.path} declares the unknown encoding {name[:40]}. Export it as UTF-8.") from None
        return codecs.lookup(name).name


@dataclass(frozen=True)
class Layout:
    #: The number of rows above the header, and above the data
    titles: int
    start: int
    header: Sequence[str]
    width: int
    places: Sequence[int]


def head_of(path: str, copy: str | None) -> bytes:
    """The beginning of a file, without a byte order mark and UTF-16's zeros."""
    with explaining_unreadable(path), open_bytes(path, copy) as content:
        return content.read(HEAD_BYTES).lstrip(b"\xef\xbb\xbf\xff\xfe").replace(b"\0", b"")


def quoted(names: Sequence[str]) -> str:
    return ", ".join([*(repr(name[:40]) for name in names[:20]), *(["..."] if len(names) > 20 else [])])


def find_header(table: Table, rows: Sequence[Row]) -> int | None:
    likely, most_filled = None, 0
    for number, (_, cells) in enumerate(rows):
        filled = sum(not is_blank(cell) for cell in cells)
        if filled > most_filled or number <= _MOST_DETAILS:
            rating = table.columns.rate_header(cells)
            if rating is Header.CERTAIN:
                return number
            if rating is Header.LIKELY and filled > most_filled and likely is None:
                likely = number
        most_filled = max(most_filled, filled)
    return likely


def find_layout(table: Table, rows: Sequence[Row]) -> Layout:
    """Finds the header and the wanted columns in the first `rows` that are not empty."""
    number = find_header(table, rows)
    if number is None:
        sample = [cells for _, cells in rows]
        width = collections.Counter(map(len, sample)).most_common(1)[0][0]
        table.names = table.unread = ()
        return Layout(0, 0, (), width, table.columns.choose_without_header(table, sample, width))
    names, start = [cell.strip() for cell in rows[number][1]], number + 1
    # A header may have two rows, such as "Source,Target" above "German,English".
    for _, cells in rows[start : start + 1]:
        if _spellings(cells) != _spellings(names) and table.columns.rate_header(cells) is Header.CERTAIN:
            pairs = itertools.zip_longest(names, cells, fillvalue="")
            names, start = [f"{upper} {lower.strip()}".strip() for upper, lower in pairs], start + 1
    return Layout(number, start, names, len(names), table.choose(names, is_ordered=True))


def data_rows(table: Table, layout: Layout, rows: Rows, delimiter: str = "") -> Rows:
    """The wanted cells of the `rows` below the header. With a `delimiter`, a row of the wrong width is refused."""
    for line, _ in itertools.islice(rows, layout.titles):
        table.leave_out(line, "above the header")
    width, places, names = layout.width, layout.places, _spellings(layout.header)
    needed = max(places) + 1
    for line, cells in itertools.islice(rows, layout.start - layout.titles, None):
        if len(cells) != width and (len(cells) < needed or not is_blank("".join(cells[width:]))):
            if delimiter:
                advice = f"Look for a stray or missing {delimiter} or quote."
                raise table.bad_row(line, f"{len(cells)} columns, but the file has {width}. {advice}")
            cells = [*cells, *[""] * (needed - len(cells))]
        # Files that were joined keep their headers, perhaps in another order.
        if names and cells[places[0]].strip().casefold() in names and _spellings(cells) == names:
            table.leave_out(line, "a repeated header")
            places = table.choose([cell.strip() for cell in cells], is_ordered=True)
            needed = max(places) + 1
        else:
            yield line, [cells[place] for place in places]


def _spellings(cells: Sequence[str]) -> set[str]:
    return {cell.strip().casefold() for cell in cells} - {""}
