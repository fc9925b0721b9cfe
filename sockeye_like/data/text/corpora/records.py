"""JSON Lines and Parquet: rows of named fields, which may be nested as in Hugging Face's ``translation`` objects."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sockeye_like.core.errors import UserError
from sockeye_like.core.extras import import_extra
from sockeye_like.data.lines import MAX_LINE_CHARACTERS, is_blank, open_bytes, read_entry_lines
from sockeye_like.data.text.corpora.columns import CorpusFile, NumberedRows

_ROWS_AT_ONCE = 4096
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_ONE_A_LINE = "JSON Lines has one whole object on each line."

#: The keys that lead to a field
_Keys = tuple[str, ...]


def read_json_lines(file: CorpusFile) -> NumberedRows:
    wanted: list[_Keys] = []
    for number, line in enumerate(read_entry_lines(file.path, file.encoding, file.copy), 1):
        if is_blank(line):
            continue
        try:
            record = json.loads(line, parse_float=str, parse_int=str, strict=False)
        except (ValueError, RecursionError) as error:
            raise file.bad_row(number, f"not valid JSON ({getattr(error, 'msg', error)}). {_ONE_A_LINE}") from error
        if not isinstance(record, dict):
            raise file.bad_row(number, f"not a JSON object. {_ONE_A_LINE}")
        wanted = wanted or _choose(file, list(_fields(record)))
        yield number, [_text(file, record, keys, number, "line") for keys in wanted]


def read_parquet(file: CorpusFile) -> NumberedRows:
    arrow, parquet = (import_extra(name, "data", f"Reading {file.path}") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        with open_bytes(file.path, file.copy) as content:
            table, number = parquet.ParquetFile(content, buffer_size=2**20, pre_buffer=False), 0
            fields = {
                field.name: dict.fromkeys(one.name for one in field.type) if arrow.types.is_struct(field.type) else None
                for field in table.schema_arrow
            }
            wanted = _choose(file, list(_fields(fields)))
            for batch in table.iter_batches(_ROWS_AT_ONCE, columns=list(map(".".join, wanted)), use_threads=False):
                for record in batch.to_pylist():
                    number += 1
                    yield number, [_text(file, record, keys, number, "row") for keys in wanted]
    except (arrow.ArrowException, OSError, UnicodeError, EOFError) as error:
        raise UserError(f"{file.path} is damaged or is not Parquet: {error}") from error


def _fields(record: Mapping[str, Any]) -> Iterator[_Keys]:
    for key, value in record.items():
        yield from [(key, inner) for inner in value] if isinstance(value, dict) else [(key,)]


def _choose(file: CorpusFile, fields: Sequence[_Keys]) -> list[_Keys]:
    """A nested field goes by its own name, unless --columns has the whole, such as ``translation.de``."""
    names = [".".join(keys) if ".".join(keys) in file.columns else keys[-1] for keys in fields]
    if len(set(names)) < len(names):
        names = list(map(".".join, fields))
    return [fields[place] for place in file.choose(names)]


def _text(file: CorpusFile, record: Any, keys: _Keys, number: int, unit: str) -> str:
    for key in keys:
        if record is None:
            break
        if not isinstance(record, dict) or key not in record:
            raise file.bad_row(number, f'there is no "{".".join(keys)}".', unit)
        record = record[key]
    if record is None:
        return ""
    if not isinstance(record, str) or _NOT_TEXT.search(record):
        raise file.bad_row(number, f'"{".".join(keys)}" is not text, but {ascii(record)[:60]}.', unit)
    if len(record) > MAX_LINE_CHARACTERS:
        raise file.bad_row(number, f"a text has over {MAX_LINE_CHARACTERS:,} characters, which is the limit.", unit)
    return record
