"""The rows of a TSV, CSV or JSON Lines file, as people and spreadsheets save them."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sockeye_like.core.errors import UserError
from sockeye_like.data.lines import is_blank, read_entry_lines

JSON_LINES = (".jsonl", ".json")

_Cells = tuple[int, list[str]]

_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')


class Row(NamedTuple):
    #: Its first
    line: int
    #: Those of the wanted columns, by their lower-case names
    cells: dict[str, str]
    #: Of all its columns
    names: Collection[str]


def ending_of(path: str) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.lower())).suffix


def read_rows(path: str, encoding: str, columns: Collection[str]) -> Iterator[Row]:
    """Only `columns` are looked at."""
    lines = read_entry_lines(path, encoding)
    match ending_of(path):
        case ".tsv" | ".txt":
            return _under_header(_tab_separated(lines), path, columns)
        case ".csv":
            return _under_header(_comma_separated(lines, path), path, columns)
        case ending if ending in JSON_LINES:
            return _objects(lines, path, columns)
    raise UserError(
        f"{path}: the name of a manifest ends in .tsv, .csv or .jsonl, which tells its format. Audio files are given "
        "without --input, and in Python as a list."
    )


def _tab_separated(lines: Iterator[str]) -> Iterator[_Cells]:
    """A quote is text, unless a spreadsheet has put it around a whole cell."""
    for number, line in enumerate(lines, 1):
        cells = ((cell, _QUOTED_CELL.fullmatch(cell)) for cell in line.split("\t"))
        yield number, [quoted[1].replace('""', '"') if quoted else cell for cell, quoted in cells]


def _comma_separated(lines: Iterator[str], path: str) -> Iterator[_Cells]:
    """Where the comma is the decimal sign, spreadsheets put semicolons between cells."""
    skipped, header = next(((index, line) for index, line in enumerate(lines) if not _is_preamble(line)), (0, ""))
    delimiter, number = max(",;\t", key=header.count), skipped + 1
    text = (f"{line}\n" for line in itertools.chain([header], lines))
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: not CSV ({error}). A cell that opens with a quote must end with one and double "
            "those within."
        ) from error


def _is_preamble(line: str) -> bool:
    return is_blank(line) or bool(re.fullmatch("sep=.", line))


def _under_header(table: Iterator[_Cells], path: str, columns: Collection[str]) -> Iterator[Row]:
    filled = ((number, cells) for number, cells in table if not is_blank("".join(cells)))
    number, header = next(filled, (1, []))
    names = [name.strip().lower() for name in header]
    if repeated := [name for name in columns if names.count(name) > 1]:
        raise UserError(f"{path}, line {number}: the column {repeated[0]} stands twice. Keep one.")
    while names and not names[-1]:
        names.pop()
    if names and not set(names) & set(columns):
        raise UserError(
            f"{path}, line {number}: the first line must name the columns, such as audio and text. It has "
            f"{', '.join(names)[:200]}."
        )
    for number, cells in filled:
        if len(cells) < len(names) or not is_blank("".join(cells[len(names) :])):
            raise UserError(f"{path}, line {number}: {len(cells)} columns, but the first line names {len(names)}.")
        wanted = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name in columns}
        yield Row(number, wanted, names)


def _objects(lines: Iterator[str], path: str, columns: Collection[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if is_blank(line):
            continue
        try:
            # Numbers keep their spelling, since a transcript may be one.
            entry = json.loads(line, parse_int=str, parse_float=str)
            cells = {name.lower(): _cell(value) for name, value in entry.items() if name.lower() in columns}
            # JSON can spell half of a surrogate pair, which no output can take.
            "".join(cells.values()).encode()
        except (ValueError, RecursionError, AttributeError) as error:
            raise UserError(
                f"{path}, line {number}: each line must be one JSON object of strings and numbers, such as "
                '{"audio": "a.wav", "text": "yes"}.'
            ) from error
        yield Row(number, cells, entry.keys())


def _cell(value: Any) -> str:
    """NeMo and lhotse write one channel as a list."""
    is_one_number = isinstance(value, list) and len(value) == 1 and str(value[0]).isdecimal()
    return str((value[0] if is_one_number else value or "").strip())
