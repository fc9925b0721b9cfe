"""JSON Lines and Parquet: rows of named fields, which may be nested as in Hugging Face's ``translation`` objects."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sockeye_like.core.errors import UserError
from sockeye_like.core.extras import import_extra
from sockeye_like.data.tables.columns import TextColumns
from sockeye_like.data.tables.table import Rows, Table
from sockeye_like.storage.lines import is_blank, open_bytes, read_entry_lines

_ROWS_AT_ONCE = 4096
#: JSON can spell half of a surrogate pair, which no output can take.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_ONE_A_LINE = "JSON Lines has one whole object on each line."

#: The keys that lead to a field
_Keys = tuple[str, ...]


def read_json_lines(table: Table) -> Rows:
    fields: list[_Keys] = []
    wanted: list[_Keys] = []
    for number, record in json_objects(table):
        if not wanted or (table.columns.may_vary and fields != list(_fields(table, record))):
            fields = list(_fields(table, record))
            try:
                wanted = _choose(table, fields)
            except UserError as error:
                raise table.bad_row(number, "it" + str(error).removeprefix(table.name)) if wanted else error from None
        yield number, [_text(table, record, keys, number) for keys in wanted]


def json_objects(table: Table) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object. Numbers stay strings with their spelling, since a text may be a number."""
    for number, line in enumerate(read_entry_lines(table.path, table.encoding, table.copy), 1):
        if is_blank(line):
            continue
        try:
            record = json.loads(line, parse_float=str, parse_int=str, strict=False)
        except (ValueError, RecursionError) as error:
            raise table.bad_row(number, f"not valid JSON ({getattr(error, 'msg', error)}). {_ONE_A_LINE}") from error
        if not isinstance(record, dict):
            raise table.bad_row(number, f"not a JSON object. {_ONE_A_LINE}")
        yield number, record


def read_parquet(table: Table) -> Rows:
    arrow, parquet = (import_extra(name, "data", f"Reading {table.path}") for name in ("pyarrow", "pyarrow.parquet"))
    table.unit = "row"
    try:
        with open_bytes(table.path, table.copy) as content:
            file, number = parquet.ParquetFile(content, buffer_size=2**20, pre_buffer=False), 0
            fields = {
                field.name: {inner.name: None for inner in field.type} if arrow.types.is_struct(field.type) else None
                for field in file.schema_arrow
            }
            wanted = _choose(table, list(_fields(table, fields)))
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=list(map(".".join, wanted)), use_threads=False):
                for record in batch.to_pylist():
                    number += 1
                    yield number, [_text(table, record, keys, number) for keys in wanted]
    except (arrow.ArrowException, OSError, UnicodeError, EOFError) as error:
        raise UserError(f"{table.path} is damaged or is not Parquet: {error}") from error


def _fields(table: Table, record: Mapping[str, Any]) -> Iterator[_Keys]:
    for key, value in record.items():
        is_split = isinstance(value, dict) and not _is_whole(table, key)
        yield from [(key, inner) for inner in value] if is_split else [(key,)]


def _is_whole(table: Table, key: str) -> bool:
    return isinstance(table.columns, TextColumns) and key.strip().casefold() in table.columns.nested


def _choose(table: Table, fields: Sequence[_Keys]) -> list[_Keys]:
    """In a corpus a nested field goes by its last key, unless --columns has the whole, such as ``translation.de``."""
    names = list(map(".".join, fields))
    if isinstance(table.columns, TextColumns):
        short = [name if name in table.columns.given else keys[-1] for name, keys in zip(names, fields, strict=True)]
        names = short if len(set(short)) == len(short) else names
    return [fields[place] for place in table.choose(names)]


def _text(table: Table, record: Any, keys: _Keys, number: int) -> str:
    for key in keys:
        if record is None:
            break
        if not isinstance(record, dict) or key not in record:
            raise table.bad_row(number, f'there is no "{".".join(keys)}".')
        record = record[key]
    if isinstance(record, list | dict) and _is_whole(table, keys[-1]):
        record = json.dumps(record, ensure_ascii=False, default=str)
    if isinstance(record, str) and not _NOT_TEXT.search(record):
        return record
    # NeMo and lhotse write one channel as a list.
    if isinstance(record, list) and len(record) == 1 and str(record[0]).isdecimal():
        return str(record[0])
    if isinstance(record, int | float | None):
        # pandas writes a missing value as NaN, which differs from itself.
        return "" if record is None or record != record else json.dumps(record)
    raise table.bad_row(number, f'"{".".join(keys)}" is not text, but {ascii(record)[:60]}.')
