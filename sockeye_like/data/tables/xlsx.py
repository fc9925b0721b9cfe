"""Excel's workbooks, with numbers and dates as their cells show them."""

import contextlib
import datetime
import decimal
import io
import itertools
import locale
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import is_same_direction
from sockeye_like.data.tables.headings import heading_of, words_of
from sockeye_like.data.tables.table import (
    ROWS_SAMPLED,
    Layout,
    Number,
    Rows,
    Table,
    data_rows,
    find_header,
    find_layout,
    quoted,
)
from sockeye_like.storage.lines import explaining_unreadable, is_blank, open_bytes

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|y+|m+|d+|h+|s+|[0#?][0#?,]*(?:\.[0#?]*,*)?(?:e[-+]0+)?|\.[0#?]+|.',
    re.IGNORECASE,
)
#: Excel shows these two of its built-in formats in the viewer's own order of day and month.
_OF_THE_VIEWER = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
_ROUNDING = decimal.Context(prec=700, rounding=decimal.ROUND_HALF_UP)
_MOST_BYTES = 2**31
_HELD_OUT = {"test", "dev", "val", "valid", "validation"}
#: How Excel stores a control character, such as the CR of a pasted line break
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")


_Moment = datetime.datetime | datetime.date | datetime.time | datetime.timedelta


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


class _NoValue(str):
    """A cell that ends the reading if its column is wanted. The text says why."""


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
        if not self._formulas.worksheets:
            raise UserError(
                f"{table.path} has no sheet that can be read. Save it as .xlsx, and not as Strict Open XML."
            )
        self.sheets = [sheet.title for sheet in self._formulas.worksheets if sheet.sheet_state == "visible"]
        self.hidden = [sheet.title for sheet in self._formulas.worksheets if sheet.sheet_state != "visible"]

    def rows(self, sheet: str) -> Rows:
        """The rows that are not empty. openpyxl gives formulas or their values, so a sheet with any is read twice."""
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
                number = Number(_shown_number(value, cell.number_format))
                number.value = value
                return number
            number = Number(_shown_moment(value, cell.number_format))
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


def _shown_number(value: float, pattern: str) -> str:
    sections = _sections(pattern)
    # The sections are for positive numbers, negative ones, and zero.
    number = 1 if value < 0 else 2 if value == 0 else 0
    tokens, sign = (sections[number], "") if number < len(sections) else (sections[0], "-" if value < 0 else "")
    digits = [token for token in tokens if re.match(r"\.?[0#?]", token)]
    exact = decimal.Decimal(f"{abs(value):.15g}").scaleb(2 * tokens.count("%"))
    # Fractions and conditions are shown as plain numbers.
    if (digits and "/" in tokens) or re.search(r"\[[<>=]", pattern):
        return _shown_number(value, "General")
    if len(digits) > 1:
        # Digits fill a pattern such as 000-0000 from the right.
        whole, shown = _digits(exact, "0" * "".join(digits).count("0")), list[str]()
        for token in reversed(digits[1:]):
            whole, shown = whole[: -len(token)], [whole[-len(token) :], *shown]
        parts = iter([whole, *shown])
    else:
        parts = iter(_digits(exact, token) for token in digits)
    general = f"{exact:f}" if not exact or 1e-9 <= exact < 1e15 else f"{exact:E}"
    texts = (
        next(parts) if token in digits else general if token.lower() in ("general", "@") else _literal(token)
        for token in tokens
    )
    return sign + "".join(texts).strip()


def _shown_moment(value: _Moment, pattern: str) -> str:
    tokens = _sections(_OF_THE_VIEWER.get(pattern, pattern))[0]
    start = datetime.datetime(1899, 12, 30)
    if isinstance(value, datetime.timedelta):
        moment = start + value
    elif isinstance(value, datetime.time):
        moment = datetime.datetime.combine(start, value)
    else:
        moment = value if isinstance(value, datetime.datetime) else datetime.datetime.combine(value, datetime.time())
    codes = [token.lower() for token in tokens]
    fields = [(place, code.strip("[]")[0]) for place, code in enumerate(codes) if re.match(r"\[?[ymdhs]+\]?$", code)]
    # After hours or before seconds, m is the minute.
    minutes = {
        place
        for number, (place, _) in enumerate(fields)
        if (number and fields[number - 1][1] == "h") or [kind for _, kind in fields[number + 1 : number + 2]] == ["s"]
    }
    language = re.search(r"\[\$[^\]-]*-([0-9a-fA-F]{3,8})\]", pattern)
    name = locale.windows_locale.get(int(language[1], 16) & 0xFFFF, "en") if language else "en"
    texts = []
    for place, (token, code) in enumerate(zip(tokens, codes, strict=True)):
        if re.fullmatch(r"\[(h+|m+|s+)\]", code):
            count = int((moment - start).total_seconds() // {"h": 3600, "m": 60, "s": 1}[code[1]])
            texts.append(str(count).zfill(len(code) - 2))
        elif re.fullmatch(r"\.0+", code):
            texts.append(f".{moment.microsecond:06}"[: len(code)])
        elif code == "am/pm" or code[0] in "ymdhs":
            texts.append(_field(moment, code, place in minutes, "am/pm" in codes, name))
        else:
            texts.append(_literal(token))
    return "".join(texts).strip()


def _field(moment: datetime.datetime, code: str, is_minute: bool, has_half_days: bool, language: str) -> str:
    from babel import dates, localedata

    if code == "am/pm":
        return "AM" if moment.hour < 12 else "PM"
    # Babel takes Unicode's notation.
    if code[0] == "d" and len(code) > 2:
        field = "E" * min(len(code), 4)
    elif code[0] == "y":
        field = "yy" if len(code) <= 2 else "yyyy"
    elif code[0] == "m" and not (is_minute and len(code) <= 2):
        field = code[:5].upper()
    else:
        field = code[:2].upper() if code[0] == "h" and not has_half_days else code[:2]
    return dates.format_datetime(moment, field, locale=language if localedata.exists(language) else "en")


def _sections(pattern: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(pattern):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _digits(value: decimal.Decimal, pattern: str) -> str:
    """Formats by a pattern such as ``#,##0.00`` or ``0.0E+00``. Each comma at its end divides by a thousand."""
    pattern, _, exponent = pattern.upper().partition("E")
    value = value.scaleb(-3 * (len(pattern) - len(pattern := pattern.rstrip(","))))
    whole, point, fraction = pattern.partition(".")
    power = value.adjusted() if exponent and value else 0
    rounded = _ROUNDING.quantize(value.scaleb(-power), decimal.Decimal(1).scaleb(-len(fraction)))
    before, _, after = f"{rounded:{',' if ',' in whole else ''}f}".partition(".")
    text = before.lstrip("0").zfill(whole.count("0")) + point + after.rstrip("0").ljust(fraction.count("0"), "0")
    return f"{text}E{power:+0{len(exponent)}}" if exponent else text


def _literal(token: str) -> str:
    """Colors and padding show nothing, and ``[$€-407]`` shows its currency."""
    if token.startswith("["):
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": ""}.get(token[0], token)
