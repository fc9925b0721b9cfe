"""Excel's workbooks."""

import contextlib
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

from sockeye_like.core.errors import UserError
from sockeye_like.data.lines import explaining_unreadable, is_blank, open_bytes
from sockeye_like.data.tables.grid import ROWS_SAMPLED, Layout, data_rows, find_header, find_layout
from sockeye_like.data.tables.headings import heading_of, words_of
from sockeye_like.data.tables.number_formats import shown_moment, shown_number
from sockeye_like.data.tables.table import Number, Rows, Table, quoted
from sockeye_like.data.text.scripts import is_same_direction

_MOST_BYTES = 2**31
_HELD_OUT = {"test", "dev", "val", "valid", "validation"}
#: How Excel stores a control character, such as the CR of a pasted line break
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")


class _NoValue(str):
    """A cell that ends the reading if its column is wanted. The text says why."""


def read_xlsx(table: Table) -> Rows:
    """The rows of each visible sheet that has the wanted columns."""
    table.unit = "row"
    workbook = _Workbook(table)
    for sheet, layout in _layouts(table, workbook).items():
        table.sheet = sheet if len(workbook.sheets) > 1 else ""
        if layout.header:
            table.choose(layout.header, is_ordered=True)
        for number, cells in data_rows(table, layout, workbook.rows(sheet)):
            if problem := next((cell for cell in cells if isinstance(cell, _NoValue)), None):
                raise table.bad_row(number, problem)
            yield number, cells


def _layouts(table: Table, workbook: "_Workbook") -> dict[str, Layout]:
    samples = {sheet: list(itertools.islice(workbook.rows(sheet), ROWS_SAMPLED)) for sheet in workbook.sheets}
    samples = {sheet: rows for sheet, rows in samples.items() if rows}
    # Beside a table with a header, a sheet without one holds notes.
    headed = [sheet for sheet, rows in samples.items() if find_header(table, rows) is not None]
    layouts, errors = {}, {}
    for sheet in headed or samples:
        table.sheet = sheet if len(workbook.sheets) > 1 else ""
        try:
            layouts[sheet] = find_layout(table, samples[sheet])
        except UserError as error:
            errors[sheet] = error
    if errors and not layouts:
        raise errors[max(errors, key=lambda sheet: len(samples[sheet]))]
    if others := [sheet for sheet in samples if sheet not in layouts]:
        table.notes.append(f"sheets left out, for lack of a header with the wanted columns: {quoted(others)}")
    if workbook.hidden:
        table.notes.append(f"hidden sheets left out: {quoted(workbook.hidden)}")
    if len(layouts) > 1:
        _check_one_corpus(table, layouts)
        table.notes.append(f"sheets read: {quoted(list(layouts))}")
    return layouts


def _check_one_corpus(table: Table, layouts: dict[str, Layout]) -> None:
    directions = [
        [heading_of(layout.header[place]).language.partition("-")[0] for place in layout.places[:2]]
        for layout in layouts.values()
        if layout.header
    ]
    if not all(itertools.starmap(is_same_direction, itertools.combinations(set(map(tuple, directions)), 2))):
        raise UserError(
            f"{table.path}: the sheets {quoted(list(layouts))} differ in their languages or in the order of them. "
            "Give --source-lang and --target-lang."
        )
    if len({_HELD_OUT.isdisjoint(words_of(sheet)) for sheet in layouts}) > 1:
        raise UserError(
            f"{table.path} has the sheets {quoted(list(layouts))}, and a test or validation set must not be read with "
            "the rest. Save each as its own file, or hide those that are not meant."
        )


class _Workbook:
    def __init__(self, table: Table) -> None:
        self._path = table.path
        with explaining_unreadable(table.path), open_bytes(table.path, table.copy) as file:
            self._content = file.read()
        with self._explaining_damage(), zipfile.ZipFile(io.BytesIO(self._content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES:
                raise UserError(f"{table.path} unpacks to over {_MOST_BYTES // 2**30} GB, the limit. Save it as CSV.")
            # A program that cannot calculate stores 0 for each formula, and asks the spreadsheet to do it.
            self._is_uncalculated = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
            self._formulas, self._values = self._load(data_only=False), None
        self.sheets = [sheet.title for sheet in self._formulas.worksheets if sheet.sheet_state == "visible"]
        self.hidden = [sheet.title for sheet in self._formulas.worksheets if sheet.sheet_state != "visible"]

    def rows(self, sheet: str) -> Rows:
        """Those that are not empty. openpyxl gives formulas or their values, so a sheet with any is read twice."""
        results: Iterator[Sequence[Any]] | None = None
        for number, row in enumerate(self._cells(self._formulas, sheet), 1):
            if results is None and any(cell.data_type == "f" for cell in row):
                self._values = self._values or self._load(data_only=True)
                results = itertools.islice(self._cells(self._values, sheet), number - 1, None)
            pairs = zip(row, next(results) if results else row, strict=True)
            cells = [self._text(result, is_formula=cell.data_type == "f") for cell, result in pairs]
            if not is_blank("".join(cells)):
                yield number, cells

    def _text(self, cell: Any, is_formula: bool) -> str:
        value = cell.value
        if is_formula and cell.data_type == "n" and (value is None or (value == 0 and self._is_uncalculated)):
            return _NoValue(f"the formula in {cell.coordinate} has no stored value. Recalculate and save the workbook.")
        if cell.data_type == "e":
            return _NoValue(f"the cell {cell.coordinate} holds the error {value}. Correct or delete it.")
        if value is None or isinstance(value, str):
            return _ESCAPE.sub(lambda match: chr(int(match[1], 16) or 32), value or "")
        if isinstance(value, bool):
            return str(value).upper()
        with self._explaining_damage():
            if isinstance(value, int | float):
                number = Number(shown_number(value, cell.number_format))
                number.value = value
                return number
            number = Number(shown_moment(value, cell.number_format))
        if isinstance(value, datetime.time):
            value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
        # Whoever types 1:30 for a minute and a half gets hours and minutes, so those count as they are shown.
        if isinstance(value, datetime.timedelta) and "s" in cell.number_format.lower():
            number.value = value.total_seconds()
            return number
        return str(number)

    def _load(self, data_only: bool) -> Any:
        # Importing it takes longer than reading most other tables.
        import openpyxl

        with self._explaining_damage():
            return openpyxl.load_workbook(io.BytesIO(self._content), read_only=True, data_only=data_only)

    def _cells(self, workbook: Any, sheet: str) -> Iterator[Sequence[Any]]:
        # Some programs store a wrong size.
        workbook[sheet].reset_dimensions()
        rows = workbook[sheet].iter_rows()
        while True:
            with self._explaining_damage():
                chunk = list(itertools.islice(rows, ROWS_SAMPLED))
            if not chunk:
                return
            yield from chunk

    @contextlib.contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        """openpyxl has no error of its own, and warns of styles and extensions that it would not save again."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except (UserError, MemoryError, ImportError):
            raise
        except Exception as error:
            cause = error.__cause__ or error
            raise UserError(f"{self._path} is damaged, or is no .xlsx workbook: {cause!r}.") from error
