"""gettext's PO catalogs."""

import gettext
import re
from typing import TYPE_CHECKING

from sockeye_like.core.errors import UserError
from sockeye_like.data.tables.columns import text_columns
from sockeye_like.data.tables.table import Rows, Table
from sockeye_like.storage.lines import is_blank, read_entry_lines

if TYPE_CHECKING:
    import polib

_CHARSET = rb"Content-Type:[^\n]*?charset=([\w.:-]+)"
_COMMENT = re.compile(r"\s*#(?![,~])")
_UNCLOSED = re.compile(r'\s*(msg\S+\s+)?"(?:[^"\\]++|\\.?)*+')
#: Most languages with several plurals have their general one here. Arabic's form for 2 has no number in it.
_MANY = 5


def read_po(table: Table) -> Rows:
    """A plural entry gives two pairs. A context only tells entries apart, and is no part of the text."""
    catalog, columns = _parsed(table), text_columns(table)
    source, target = (catalog.metadata.get(key, "").partition("@")[0] for key in ("X-Source-Language", "Language"))
    if not (places := columns.choose_sides(table, source, target)):
        raise UserError(
            f"{table.path} translates {f'{source} ' if source else ''}into {target or 'an unnamed language'}, but "
            f"{' and '.join(filter(None, columns.languages))} are wanted."
        )
    singular, plural = _plural_forms(table, catalog.metadata.get("Plural-Forms", ""))
    for entry in catalog:
        line, pairs = entry.linenum or 1, [(entry.msgid, entry.msgstr)]
        if entry.msgid_plural:
            # A language with one form for all numbers translates the plural.
            originals = {singular: entry.msgid, plural: entry.msgid_plural}
            pairs = [(text, entry.msgstr_plural.get(form, "")) for form, text in originals.items()]
        for pair in pairs:
            if entry.obsolete or entry.fuzzy or is_blank(pair[1]):
                table.leave_out(line, "obsolete" if entry.obsolete else "fuzzy" if entry.fuzzy else "untranslated")
            else:
                yield line, [pair[place] for place in places]
        for _ in range(len(pairs), len(entry.msgstr_plural)):
            table.leave_out(line, "a further plural form")


def _parsed(table: Table) -> "polib.POFile":
    import polib

    lines = []
    for number, line in enumerate(read_entry_lines(table.path, table.declared_encoding(_CHARSET), table.copy), 1):
        # polib would take the line's last character for the quote.
        if _UNCLOSED.fullmatch(line):
            raise table.bad_row(number, "the closing quote is missing.")
        # It also refuses a comment without a space after #, and ends a line at characters such as U+2028.
        lines.append("#" if _COMMENT.match(line) else " ".join(line.splitlines()))
    # It loses the last entry if a comment follows it.
    text = "\n".join([*lines, 'msgid "end"', 'msgstr ""'])
    try:
        catalog = polib.pofile(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"{table.path} is not valid PO. {error}.") from error
    catalog.pop()
    return catalog


def _plural_forms(table: Table, header: str) -> tuple[int, int]:
    """Which of an entry's translations are for one thing, and for many."""
    rule = re.search(r"plural\s*=([^;]+)", header)
    if not rule or rule[1] == "EXPRESSION":
        return 0, 1
    try:
        form = gettext.c2py(rule[1])
        return form(1), form(_MANY)
    except (ValueError, ArithmeticError) as error:
        raise UserError(f"{table.path}: its header's Plural-Forms cannot be read ({error}).") from error
