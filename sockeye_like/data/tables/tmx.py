"""TMX translation memories."""

import itertools
from collections.abc import Iterator

from sockeye_like.data.tables.columns import ENTRIES_SAMPLED, choose_languages, language_of
from sockeye_like.data.tables.inline_codes import texts_of
from sockeye_like.data.tables.table import Rows, Table
from sockeye_like.data.tables.xml_stream import Element, read_units


def read_tmx(table: Table) -> Rows:
    return ((line, texts_of(sides)) for line, sides in read_segments(table))


def read_segments(table: Table) -> Iterator[tuple[int, list[Element | None]]]:
    """The line of each unit, and its segment for each side, which is None where the unit lacks that language."""
    source = ""

    def by_language() -> Iterator[tuple[int, dict[str, Element]]]:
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

    units = by_language()
    if first := list(itertools.islice(units, ENTRIES_SAMPLED)):
        languages = choose_languages(table, [segments for _, segments in first], source)
        for line, segments in itertools.chain(first, units):
            yield line, [language.pick(segments) for language in languages]
