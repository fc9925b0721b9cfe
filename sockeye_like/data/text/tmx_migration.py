"""Resuming a run that began on the text of a TMX file without its inline codes.

Its prepared copy is not enough: a resume checks the files against it, and reads the validation text again.
"""

import dataclasses
from pathlib import Path

from sockeye_like.data.prepared_folder import unless_unusable
from sockeye_like.data.tables.formats import TMX, format_of, read_texts
from sockeye_like.data.tables.table import Rows, Table
from sockeye_like.data.tables.tmx import read_segments
from sockeye_like.data.tables.xml_stream import Element
from sockeye_like.data.text.parallel_text import TextFiles, fingerprint_of
from sockeye_like.data.text.prepared import TextInfo


def as_the_run_read_them(files: TextFiles, scratch: Path, task: str) -> TextFiles:
    """Leaves the inline codes out if the run's prepared data in `scratch` was made without them."""
    if any(format_of(path, files.copies.get(path)) is TMX for path in files.options.corpus):
        without_codes = dataclasses.replace(files, read_table=_read_without_codes)
        with unless_unusable(scratch):
            info = TextInfo.read(scratch, task)
            is_same_text = info.text == fingerprint_of(without_codes.training())
            # Training text without any codes reads alike in both ways, though the validation text may not.
            if is_same_text and not (info.knows_inline_codes and info.text == fingerprint_of(files.training())):
                return without_codes
    return files


def _read_without_codes(table: Table) -> Rows:
    if format_of(table.path, table.copy) is not TMX:
        yield from read_texts(table)
        return
    for line, sides in read_segments(table):
        yield line, [" ".join(_text_of(side).split()).replace("\ufeff", "") for side in sides]


def _text_of(part: Element | str | None) -> str:
    if not isinstance(part, Element):
        return part or ""
    if part.name == "ph":
        return " " if not (code := part.text()) or code.startswith(("<", "{\\", "\\")) else code
    return "" if part.name in ("bpt", "ept", "it", "ut") else "".join(map(_text_of, part.content))
