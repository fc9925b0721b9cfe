"""TBX termbases, in the martif dialect of 2008 and in version 3."""

import itertools
import re
from collections.abc import Sequence

from sockeye_like.data.tables.columns import ENTRIES_SAMPLED, choose_languages, language_of
from sockeye_like.data.tables.table import Rows, Table
from sockeye_like.data.tables.xml_stream import Element, read_units

#: The standard's values, and those of memoQ, MultiTerm and Phrase
FORBIDDEN = re.compile(r"deprecated|superseded|forbidden|obsolete|rejected|not ?recommended|non-?term|do not use")
_STATUS = re.compile(r"status|authorization|usage$|flags")


def read_tbx(table: Table) -> Rows:
    """Each term of the source, with the target's preferred one."""
    units = read_units(table, ["martif", "tbx"], ["termEntry", "conceptEntry"])
    entries = ((entry, _terms_by_language(table, entry), around[0]) for entry, around in units)
    if not (first := list(itertools.islice(entries, ENTRIES_SAMPLED))):
        return
    languages = choose_languages(table, [terms for _, terms, _ in first], first[0][2].get("xml:lang"))
    for entry, terms, _ in itertools.chain(first, entries):
        sides = [language.pick(terms) or [] for language in languages]
        allowed = [_allowed(table, side) for side in sides]
        if not all(sides):
            table.leave_out(entry.line, "untranslated")
        elif all(allowed):
            yield from ((entry.line, [term, *(side[0] for side in allowed[1:])]) for term in allowed[0])


def _terms_by_language(table: Table, entry: Element) -> dict[str, list[tuple[Element, str]]]:
    """Each term with its status, which may also be that of its language or of the whole entry."""
    by_language: dict[str, list[tuple[Element, str]]] = {}
    shared = _status(entry.children("descrip", "admin", "descripGrp"))
    for section in entry.children("langSet", "langSec"):
        terms = by_language.setdefault(language_of(table, section), [])
        inherited = f"{shared} {_status(section.children('descrip', 'admin'))}"
        for group in section.children("tig", "ntig", "termSec"):
            term = next((element for element in group.descendants() if element.name == "term"), None)
            if term and term.text().strip():
                terms.append((term, f"{inherited} {_status([group])}"))
    return by_language


def _status(elements: Sequence[Element]) -> str:
    values = []
    for note in itertools.chain(elements, *(element.descendants() for element in elements)):
        # The DCT style has an element for each type.
        name = (note.get("type") or note.name).lower()
        if name in ("forbidden", "preferred"):
            values += [name] if note.text().strip().lower() in ("true", "yes", "1") else []
        elif _STATUS.search(name):
            values.append(note.text().lower())
    return " ".join(values)


def _allowed(table: Table, terms: Sequence[tuple[Element, str]]) -> list[str]:
    """The terms that are not forbidden, with the preferred ones first."""
    allowed = []
    for term, status in sorted(terms, key=lambda pair: "preferred" not in pair[1]):
        if FORBIDDEN.search(status):
            table.leave_out(term.line, "forbidden")
        else:
            allowed.append(" ".join(term.text().split()))
    return allowed
