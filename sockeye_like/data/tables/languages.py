"""Choosing the languages of a file whose entries may have any number of them, as TMX and TBX do."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from sockeye_like.data.tables.columns import text_columns
from sockeye_like.data.tables.table import Table
from sockeye_like.data.tables.xml_stream import Element
from sockeye_like.data.text.scripts import plain_code

ENTRIES_SAMPLED = 1000

Value = TypeVar("Value")


@dataclass(frozen=True)
class Language:
    code: str
    #: Whether its regional variants are not wanted
    is_exact: bool

    def pick(self, entry: Mapping[str, Value]) -> Value | None:
        if self.is_exact or self.code in entry:
            return entry.get(self.code)
        return next((value for code, value in entry.items() if plain_code(code) == self.code), None)


def language_of(table: Table, element: Element) -> str:
    if not (code := element.get("xml:lang") or element.get("lang")):
        raise table.bad_row(element.line, f"a <{element.name}> has no xml:lang.")
    return code.lower().replace("_", "-")


def choose_languages(table: Table, entries: Sequence[Collection[str]], source: str) -> list[Language]:
    """For each side. `entries` has the languages of the first ones, and `source` is the one that the file names."""
    columns = text_columns(table)
    asked = [code and code.lower().replace("_", "-") for code in columns.given or columns.languages]
    codes = list(dict.fromkeys(code for entry in entries for code in entry))
    # A memory often mixes en-US and en-GB. They are kept apart only where one is asked for, or an entry has both.
    apart = {plain_code(code) for code in asked if code and "-" in code and code in codes}
    apart |= {code for entry in entries for code, count in Counter(map(plain_code, entry)).items() if count > 1}
    merged = list(dict.fromkeys(code if plain_code(code) in apart else plain_code(code) for code in codes))
    merged.sort(key=lambda code: plain_code(code) != plain_code(source))
    is_ordered = plain_code(source) in map(plain_code, codes)
    if is_ordered and len(merged) == len(asked) and not any(asked):
        chosen = merged
    else:
        chosen = [merged[place] for place in table.choose(merged, is_ordered)]
    return [Language(code, plain_code(code) in apart) for code in chosen]
