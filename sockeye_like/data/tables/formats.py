"""The table of formats, reading a file by its format, and refusing such a file where lines of text are wanted."""

import functools
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sockeye_like.core.errors import UserError
from sockeye_like.data.tables.delimited import read_delimited
from sockeye_like.data.tables.po import read_po
from sockeye_like.data.tables.records import read_json_lines, read_parquet
from sockeye_like.data.tables.table import HEAD_BYTES, Rows, Table, head_of, quoted
from sockeye_like.data.tables.tbx import read_tbx
from sockeye_like.data.tables.tmx import read_tmx
from sockeye_like.data.tables.xliff import read_xliff
from sockeye_like.data.tables.xlsx import read_xlsx
from sockeye_like.storage.lines import MAX_LINE_CHARACTERS, read_lines
from sockeye_like.storage.outputs import is_compressed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Format:
    name: str
    #: None for a format that is recognized only so that the refusal can name it
    read: Callable[[Table], Rows] | None
    endings: str = ""
    #: A pattern for the file's first bytes
    beginning: bytes = rb"(?!)"
    #: Whether its lines can be a model's input as they are
    has_lines: bool = False
    #: Whether a translation tool writes it, so that no person can be asked to weed it
    is_export: bool = False
    #: Whether it is read in parts. Another format is in memory anyway, and slow to read again.
    is_streamed: bool = True


def _xml(roots: bytes) -> bytes:
    return rb"\s*(?><\?.*?\?>\s*|<!--.*?-->\s*)*+<(!DOCTYPE\s+|\w+:)?(%s)[\s>]" % roots


_PO = rb'(?>\s*#[^\n]*)*+\s*msg(id|ctxt)\s*"'
_XLIFF_ENDINGS = ".xlf .xliff .sdlxliff .mqxliff .mxliff .txlf"
_ZIP = rb"PK\x03\x04"

CSV = Format("CSV", read_delimited, ".csv", has_lines=True)
TSV = Format("TSV", functools.partial(read_delimited, delimiter="\t"), ".tsv", has_lines=True)
JSON_LINES = Format("JSON Lines", read_json_lines, ".jsonl .ndjson .json", rb'\s*\{\s*"[^"\n]*"\s*:', has_lines=True)
TMX = Format("TMX", read_tmx, ".tmx", _xml(b"tmx"), is_export=True)
FORMATS = (
    CSV,
    TSV,
    JSON_LINES,
    Format("Parquet", read_parquet, ".parquet", rb"PAR1[\x00-\x1f]"),
    Format("an Excel workbook", read_xlsx, ".xlsx .xlsm", _ZIP + rb".*?\bxl/", is_streamed=False),
    TMX,
    Format("XLIFF", read_xliff, _XLIFF_ENDINGS, _xml(b"xliff"), is_export=True),
    Format("TBX", read_tbx, ".tbx", _xml(b"martif|tbx"), is_export=True),
    Format("a PO catalog", read_po, ".po .pot", _PO, is_export=True, is_streamed=False),
    Format("a compiled gettext catalog", None, beginning=rb"\xde\x12\x04\x95|\x95\x04\x12\xde"),
    Format("an office document or a zip archive", None, beginning=_ZIP),
    Format("an old or encrypted office document", None, beginning=rb"\xd0\xcf\x11\xe0"),
    Format("a PDF document", None, beginning=rb"%PDF-\d"),
    Format("an RTF document", None, beginning=rb"\{\\rtf\d"),
    Format("an application's XML resources", None, beginning=_xml(b"resources|TS|plist")),
    Format("XML, but not TMX, XLIFF or TBX", None, ".xml"),
)


def format_of(path: str, copy: str | None = None) -> Format:
    """Tells the format by the file's beginning before its name. Only JSON needs the name, as text may begin like it."""
    ending, beginning = format_by_ending(path), _by_beginning(head_of(path, copy))
    if beginning and not beginning.has_lines and (beginning.read or not ending or ending.has_lines):
        return beginning
    return ending or beginning or CSV


def format_by_ending(path: str) -> Format | None:
    ending = os.path.splitext(os.path.splitext(path)[0] if is_compressed(path) else path)[1].lower()
    return next((format for format in FORMATS if ending in format.endings.split()), None)


def read_table(table: Table) -> Rows:
    format, is_empty = format_of(table.path, table.copy), True
    if not format.read:
        raise UserError(f"{table.path} is {format.name}. Save its table as .xlsx or CSV, or export TMX, XLIFF or PO.")
    for row in format.read(table):
        is_empty = False
        yield row
    if is_empty and (summary := table.summary()):
        raise UserError(f"{table.path} has no entry that can be used: {summary}.")


def read_texts(table: Table) -> Rows:
    """Reads the rows, with each cell made into one line."""
    for line, cells in read_table(table):
        if max(map(len, cells)) > MAX_LINE_CHARACTERS:
            raise table.bad_row(line, f"a text has over {MAX_LINE_CHARACTERS:,} characters, which is the limit.")
        yield line, [cell.replace("\n", " ").replace("\r", " ").replace("\ufeff", "") for cell in cells]


def report(table: Table) -> None:
    """Logs which columns were taken and what was left out, once the table has been read."""
    if table.names:
        unread = f", and not {quoted(table.unread)}" if table.unread else ""
        is_doubtful = any(table.columns.looks_wanted(name, table.names) for name in table.unread)
        level = logging.WARNING if is_doubtful else logging.INFO
        logger.log(level, "%s: read the columns %s%s.", table.path, quoted(table.names), unread)
    if summary := table.summary():
        logger.warning("%s: %s.", table.path, summary)


def read_plain_lines(path: str | None, encoding: str, copy: str | None = None) -> Iterator[str]:
    """`read_lines` for a model's input or output. A document's syntax must not pass for sentences."""
    if path and os.path.isfile(copy or path):
        _refuse_document(path, head_of(path, copy))
        return read_lines(path, encoding, copy)
    return _checked_as_they_come(path or "Standard input", read_lines(path, encoding, copy))


def refuse_corpus_as_plain_text(path: str, copy: str | None, is_both_sides: bool) -> None:
    """Refuses a table as a text file. TSV and JSON may be text, so they must be named so or given twice."""
    head, ending = head_of(path, copy), format_by_ending(path)
    # Another ending may be a language, as in train.po for Polish.
    ending = ending if ending and ending.has_lines else None
    format = _by_beginning(head)
    if format is JSON_LINES and not (is_both_sides or ending):
        return
    lines = [line for line in head.split(b"\n")[:-1] if line.strip()]
    has_tabs = bool(lines) and all(b"\t" in line.strip() for line in lines)
    if not format and (has_tabs and (is_both_sides or ending) or is_both_sides and ending):
        format = ending or TSV
    if format:
        remedy = "Give it as --corpus or --validation-corpus" if format.read else "Save it as CSV for --corpus"
        raise UserError(f"{path} is {format.name}, not plain text with one sentence a line. {remedy}.")


def _checked_as_they_come(name: str, lines: Iterator[str]) -> Iterator[str]:
    """Refuses a document in a pipe. Its writer may be waiting for an answer, so no line is held back."""
    head = b""
    for number, line in enumerate(lines):
        _refuse_document(name, head := head + f"{line}\n".encode())
        yield line
        if number >= 100 or len(head) > HEAD_BYTES:
            break
    yield from lines


def _refuse_document(name: str, head: bytes) -> None:
    if (format := _by_beginning(head)) and not format.has_lines:
        raise UserError(
            f"{name} is {format.name}, not plain text with one sentence a line. This command reads lines, and no "
            "documents. To translate one, open it in a translation tool, and connect that to the serve command."
        )


def _by_beginning(head: bytes) -> Format | None:
    return next((format for format in FORMATS if re.match(format.beginning, head, re.DOTALL)), None)
