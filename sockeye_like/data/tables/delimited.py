"""TSV and CSV, as programs and spreadsheets save them."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sockeye_like.data.tables.table import ROWS_SAMPLED, Rows, Table, data_rows, find_layout
from sockeye_like.storage.lines import MAX_LINE_CHARACTERS, is_blank, read_entry_lines

_MOST_LINES_IN_A_CELL = 1000
_DELIMITER_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon"}
_QUOTED_CELL = re.compile(r'"((?:[^"]++|"")*+)"')
_CELL = rf'(?:{_QUOTED_CELL.pattern}|[^"\t\n]*+)'
_QUOTED_ROW = re.compile(rf"{_CELL}(?:\t{_CELL})*+")
_LETTER = re.compile(r"[^\W\d]")


def read_delimited(table: Table, delimiter: str | None = None) -> Rows:
    head = list(itertools.islice(_lines(table), ROWS_SAMPLED))
    # Excel's way to name the delimiter
    stated = re.fullmatch(r'"?sep=([^" \r])"?', head[0]) if head else None
    delimiter = stated[1] if stated else delimiter or _delimiter(head)
    is_quoted = delimiter != "\t" or _has_quoted_cells(table)
    records = _records(table, delimiter, is_quoted, skipped=bool(stated))
    if first := list(itertools.islice(records, ROWS_SAMPLED)):
        name = _DELIMITER_NAMES.get(delimiter, repr(delimiter))
        yield from data_rows(table, find_layout(table, first), itertools.chain(first, records), name)


def _lines(table: Table) -> Iterator[str]:
    return read_entry_lines(table.path, table.encoding, table.copy)


def _records(table: Table, delimiter: str, is_quoted: bool, skipped: int) -> Rows:
    """The rows that are not empty, each with the line that it begins on."""
    lines = itertools.islice(_lines(table), skipped, None)
    if not is_quoted:
        yield from ((number, line.split("\t")) for number, line in enumerate(lines, skipped + 1) if not is_blank(line))
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    reader, number = _reader(lines, delimiter), skipped + 1
    try:
        for cells in reader:
            if not is_blank("".join(cells)):
                yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise table.bad_row(number, f'{error}. Inside a quoted cell, write a quote as "".') from error


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    ended = (line.replace("\r", " ") + "\n" for line in lines)
    return csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)


def _delimiter(lines: Sequence[str]) -> str:
    """The delimiter that gives most lines the same width. Sentences have commas, so a comma loses a tie."""

    def regular_lines(delimiter: str) -> int:
        widths, reader, done = collections.Counter[int](), _reader(lines, delimiter), 0
        with contextlib.suppress(csv.Error):
            for cells in reader:
                widths[len(cells)] += reader.line_num - done
                done = reader.line_num
        if delimiter == "\t":
            widths |= collections.Counter(line.count("\t") + 1 for line in lines)
        return max((count for width, count in widths.items() if width > 1), default=0)

    return max("\t;,|", key=regular_lines)


def _has_quoted_cells(table: Table) -> bool:
    """In most TSV a quote is text. Spreadsheets and pandas quote as in CSV, and then every quote fits that rule.

    They quote a cell that needs it, or all text, or all that has their list separator, a comma or a semicolon.
    So "Stop!" among bare cells is text.
    """
    lines, most_tabs = _lines(table), 0
    # Each is kept while every quoted cell has one of its signs, and no bare cell has the first.
    separators = [",;", ";"]
    has_quotes = is_needed = has_bare_text = False
    for number, row in enumerate(lines):
        if '"' in row:
            # R writes a quote inside a quoted cell as \". Reading it as quoted names that line and the remedy.
            if has_quotes and not has_bare_text and '\\"' in row and _QUOTED_ROW.fullmatch(row.replace('\\"', "")):
                return True
            parts, quotes = [row], row.count('"')
            while quotes % 2 and len(parts) < _MOST_LINES_IN_A_CELL and (following := next(lines, None)) is not None:
                parts.append(following)
                quotes += following.count('"')
            # Lines that are whole rows by themselves are a quotation that runs over several sentences.
            are_rows = len(parts) > 1 and all(part.lstrip().count("\t") >= max(1, most_tabs) for part in parts)
            if are_rows or not _QUOTED_ROW.fullmatch(row := "\n".join(parts)):
                return False
            for cell in _QUOTED_CELL.findall(row):
                is_needed |= not cell or '"' in cell or "\t" in cell or "\n" in cell
                separators = [signs for signs in separators if any(sign in cell for sign in signs)]
            has_quotes, row = True, _QUOTED_CELL.sub("", row)
        else:
            most_tabs = max(most_tabs, row.count("\t"))
        separators = [signs for signs in separators if signs[0] not in row]
        # A header may have been written by other means.
        has_bare_text = has_bare_text or bool(number and _LETTER.search(row))
    return has_quotes and (is_needed or not has_bare_text or bool(separators))
