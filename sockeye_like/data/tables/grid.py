"""Rows of cells, as in CSV and spreadsheets: finding the header, and taking the wanted columns."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from sockeye_like.data.lines import is_blank
from sockeye_like.data.tables.table import Header, Row, Rows, Table

ROWS_SAMPLED = 100
#: Above a header there may be a title, and this many rows of details that are as wide as the table.
_MOST_DETAILS = 10


@dataclass(frozen=True)
class Layout:
    #: The number of rows above the header, and above the data
    titles: int
    start: int
    header: Sequence[str]
    width: int
    places: Sequence[int]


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
    """`rows` are the first ones that are not empty."""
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
    """Of all `rows` that are not empty. With a `delimiter`, one with too few or too many cells is refused."""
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
