"""TMX translation memories."""

import itertools
from collections.abc import Iterator

from sockeye_like.data.tables.columns import ENTRIES_SAMPLED, choose_languages, language_of
from sockeye_like.data.tables.inline_codes import texts_of
from sockeye_like.data.tables.table import Rows, Table
from sockeye_like.data.tables.xml_stream import Element, read_units


def read_tmx(table: Table) -> Rows:
    """A unit that lacks a language has a blank side."""
    source = ""

    def read_segments() -> Iterator[tuple[int, dict[str, Element]]]:
        nonlocal source
        for unit, _ in read_units(table, ["tmx"], ["header", "tu"]):
            if unit.name == "header":
                source = unit.get("srclang")
                continue
            segments: dict[str, Element] = {}
            for variant in unit.children("tuv"):
                for segment in variant.children("seg"):
                    segments.setdefault(language_of(table, variant), segment)
            yield unit.line, segments

    units = read_segments()
    if first := list(itertools.islice(units, ENTRIES_SAMPLED)):
        languages = choose_languages(table, [segments for _, segments in first], source)
        for line, segments in itertools.chain(first, units):
            sides = [language.pick(segments) for language in languages]
            yield line, texts_of(sides) if table.keeps_codes else [" ".join(_bare(side).split()) for side in sides]


def _bare(part: Element | str | None) -> str:
    """A segment without its inline codes, for resuming a run that began on such text."""
    if not isinstance(part, Element):
        return part or ""
    if part.name == "ph":
        return " " if not (code := part.text()) or code.startswith(("<", "{\\", "\\")) else code
    return "" if part.name in ("bpt", "ept", "it", "ut") else "".join(map(_bare, part.content))
