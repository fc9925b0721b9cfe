"""TSV and CSV, as programs and spreadsheets save them."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sockeye_like.core.errors import UserError
from sockeye_like.data.lines import MAX_LINE_CHARACTERS, is_blank, read_entry_lines
from sockeye_like.data.text.corpora.columns import CorpusFile, NumberedRows

_ROWS_SAMPLED, _MOST_LINES_IN_A_CELL = 100, 100
_ONE_COLUMN = "A .tsv file needs tabs, and a .csv file may have any delimiter. A corpus in plain text takes -s and -t."
_CELL = r'(?:"(?:[^"]|"")*+"|[^"\t\n]*+)'
_QUOTED_ROW = re.compile(rf"{_CELL}(?:\t{_CELL})*+")


def read_delimited(file: CorpusFile, delimiter: str | None = None) -> NumberedRows:
    head = list(itertools.islice(_lines(file), _ROWS_SAMPLED))
    # Excel's way to name the delimiter
    stated = re.fullmatch(r'"?sep=([^" \r])"?', head[0]) if head else None
    delimiter = stated[1] if stated else delimiter or _delimiter(head)
    is_quoted = delimiter != "\t" or _has_quoted_cells(file)
    records = _records(file, delimiter, is_quoted, skipped=bool(stated))
    first = list(itertools.islice(records, _ROWS_SAMPLED))
    if not first:
        return
    start, width, places = _layout(file, [cells for _, cells in first])
    needed, name = max(places) + 1, {"\t": "tab", ",": "comma", ";": "semicolon"}.get(delimiter, repr(delimiter))
    for line, cells in itertools.chain(first[start:], records):
        if len(cells) != width and (len(cells) < needed or not is_blank("".join(cells[width:]))):
            raise file.bad_row(
                line, f"{len(cells)} columns, but the file has {width}. Look for a stray or missing {name} or quote."
            )
        yield line, [cells[place] for place in places]


def _lines(file: CorpusFile) -> Iterator[str]:
    return read_entry_lines(file.path, file.encoding, file.copy)


def _records(file: CorpusFile, delimiter: str, is_quoted: bool, skipped: int) -> NumberedRows:
    """Those that are not empty, each with the line that it begins on."""
    lines = itertools.islice(_lines(file), skipped, None)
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
        raise file.bad_row(number, f'{error}. Inside a quoted cell, write a quote as "".') from error


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    ended = (line.replace("\r", " ") + "\n" for line in lines)
    return csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)


def _delimiter(lines: Sequence[str]) -> str:
    """The one that gives most lines the same number of columns. Sentences have commas, so a comma loses a tie."""

    def regular_lines(delimiter: str) -> int:
        widths = collections.Counter[int]()
        if delimiter == "\t":
            widths.update(line.count("\t") + 1 for line in lines)
        else:
            with contextlib.suppress(csv.Error):
                for cells in _reader(lines, delimiter):
                    widths[len(cells)] += 1
        return max((count for width, count in widths.items() if width > 1), default=0)

    return max("\t;,|", key=regular_lines)


def _has_quoted_cells(file: CorpusFile) -> bool:
    """In most TSV a quote is text. Spreadsheets and pandas quote as in CSV, and then every quote fits that rule."""
    lines, has_quotes, most_tabs = _lines(file), False, 0
    for row in lines:
        if '"' not in row:
            most_tabs = max(most_tabs, row.count("\t"))
            continue
        parts, quotes = [row], row.count('"')
        while quotes % 2 and len(parts) < _MOST_LINES_IN_A_CELL and (following := next(lines, None)) is not None:
            parts.append(following)
            quotes += following.count('"')
        # Lines that are whole rows by themselves are a quotation that runs over several sentences.
        are_rows = len(parts) > 1 and all(part.count("\t") >= max(1, most_tabs) for part in parts)
        if are_rows or not _QUOTED_ROW.fullmatch("\n".join(parts)):
            return False
        has_quotes = True
    return has_quotes


def _layout(file: CorpusFile, rows: Sequence[Sequence[str]]) -> tuple[int, int, list[int]]:
    """The first row of data, the number of columns, and the places of the wanted ones."""
    filled = [sum(not is_blank(cell) for cell in cells) for cells in rows]
    for number, cells in enumerate(rows):
        # Above a header there may be a title.
        if filled[number] > max(filled[:number], default=0) and file.is_header(cells):
            return number + 1, len(cells), file.choose([cell.strip() for cell in cells], is_ordered=True)
    width = collections.Counter(map(len, rows)).most_common(1)[0][0]
    if file.columns:
        is_numbered = all(name.isdecimal() for name in file.columns)
        return 0, width, file.choose([str(place + 1) for place in range(width)] if is_numbered else rows[0])
    places = sorted({place for cells in rows for place, cell in enumerate(cells[:width]) if not is_blank(cell)})
    if len(places) < len(file.languages):
        raise UserError(f"{file.path} has only one column. {_ONE_COLUMN}")
    if len(places) > len(file.languages):
        first = ", ".join(repr(cell[:30]) for cell in rows[0][:8])
        raise UserError(f"{file.path} has {len(places)} columns, beginning with {first}. {file.remedy}")
    return 0, width, places
