"""Telling a corpus file's format, by the ending of its name or else by its beginning."""

import functools
import os
import re
from collections.abc import Callable

from sockeye_like.core.errors import UserError
from sockeye_like.data.lines import explaining_unreadable, open_bytes
from sockeye_like.data.text.corpora.columns import CorpusFile, NumberedRows
from sockeye_like.data.text.corpora.delimited import read_delimited
from sockeye_like.data.text.corpora.records import read_json_lines, read_parquet
from sockeye_like.data.text.corpora.tmx import read_tmx
from sockeye_like.runtime.output import is_compressed

_READERS: dict[str, Callable[[CorpusFile], NumberedRows]] = {
    "TSV": functools.partial(read_delimited, delimiter="\t"),
    "CSV": read_delimited,
    "JSON Lines": read_json_lines,
    "Parquet": read_parquet,
    "TMX": read_tmx,
}
_ENDINGS = {".tsv": "TSV", ".csv": "CSV", ".parquet": "Parquet", ".tmx": "TMX"}
_ENDINGS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON Lines")
_BEGINNINGS = {
    "Parquet": rb"PAR1[\x00-\x1f]",
    "TMX": rb"\s*(<\?xml[^>]*>\s*)?(?><!--.*?-->\s*)*+<(!DOCTYPE )?tmx\b",
    "JSON Lines": rb'\s*\{\s*"[^"\n]*"\s*:',
    "a spreadsheet or an archive": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
}


def read_corpus(file: CorpusFile) -> NumberedRows:
    """Each text is one line."""
    name = _by_ending(file.path) or _by_beginning(_head(file.path, file.copy)) or "CSV"
    if name not in _READERS:
        raise UserError(f"{file.path} is {name}. Save its table as CSV in UTF-8.")
    for line, texts in _READERS[name](file):
        yield line, [text.replace("\n", " ").replace("\r", " ").replace("\ufeff", "") for text in texts]


def refuse_corpus_as_plain_text(path: str, copy: str | None, is_both_sides: bool) -> None:
    """Plain text may have tabs, and JSON may be a model's input, so those must also be named so or given twice."""
    head, ending = _head(path, copy), _by_ending(path)
    name = _by_beginning(head)
    if name == "JSON Lines" and not (is_both_sides or ending):
        return
    lines = [line for line in head.split(b"\n")[:-1] if line.strip()]
    has_tabs = bool(lines) and all(b"\t" in line.strip() for line in lines)
    if not name and (has_tabs and (is_both_sides or ending) or is_both_sides and ending):
        name = ending or "TSV"
    if name:
        remedy = "Give it as --corpus or --validation-corpus" if name in _READERS else "Save it as CSV for --corpus"
        raise UserError(f"{path} is {name}, not plain text with one sentence a line. {remedy}.")


def _by_ending(path: str) -> str | None:
    name = os.path.splitext(path)[0] if is_compressed(path) else path
    return _ENDINGS.get(os.path.splitext(name)[1].lower())


def _by_beginning(head: bytes) -> str | None:
    return next((name for name, pattern in _BEGINNINGS.items() if re.match(pattern, head, re.DOTALL)), None)


def _head(path: str, copy: str | None) -> bytes:
    """Without a byte order mark and UTF-16's zeros."""
    with explaining_unreadable(path), open_bytes(path, copy) as content:
        return content.read(2048).lstrip(b"\xef\xbb\xbf\xff\xfe").replace(b"\0", b"")
