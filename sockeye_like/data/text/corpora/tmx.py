"""TMX translation memories. No entity is expanded and nothing is fetched."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NoReturn
from xml.parsers import expat

from sockeye_like.data.lines import MAX_LINE_CHARACTERS, explaining_unreadable, open_bytes
from sockeye_like.data.text.corpora.columns import CorpusFile, NumberedRows
from sockeye_like.data.text.scripts import plain_code

_UNITS_SAMPLED, _MOST_DEPTH = 1000, 100
_INVALID_TOKEN = "a bare & or <, a control character, or a byte of another encoding"
#: They hold the formatting codes of the original document, not its text.
_CODES = {"bpt", "ept", "it", "ph", "ut"}


@dataclass
class _Unit:
    line: int
    #: By language, in lower case
    segments: dict[str, str] = field(default_factory=dict)


def read_tmx(file: CorpusFile) -> NumberedRows:
    reader = _Reader(file)
    units = reader.units()
    first = list(itertools.islice(units, _UNITS_SAMPLED))
    if not first:
        return
    wanted = _languages(file, first, reader.source)
    for unit in itertools.chain(first, units):
        yield unit.line, [_segment(unit, name, is_only) for name, is_only in wanted]


def _languages(file: CorpusFile, units: list[_Unit], source: str) -> list[tuple[str, bool]]:
    """For each side: a language, and whether its regional variants are not wanted."""
    asked = [name and name.lower().replace("_", "-") for name in file.columns or file.languages]
    names = list(dict.fromkeys(name for unit in units for name in unit.segments))
    # A memory often mixes en-US and en-GB. They are kept apart only where one is asked for, or a unit has both.
    apart = {plain_code(name) for name in asked if name and "-" in name and name in names}
    apart |= {code for unit in units for code, count in Counter(map(plain_code, unit.segments)).items() if count > 1}
    merged = list(dict.fromkeys(name if plain_code(name) in apart else plain_code(name) for name in names))
    merged.sort(key=lambda name: plain_code(name) != plain_code(source))
    places = file.choose(merged, is_ordered=plain_code(source) in map(plain_code, names))
    return [(merged[place], plain_code(merged[place]) in apart) for place in places]


def _segment(unit: _Unit, language: str, is_only: bool) -> str:
    if is_only or language in unit.segments:
        return unit.segments.get(language, "")
    return next((text for name, text in unit.segments.items() if plain_code(name) == language), "")


class _Reader:
    def __init__(self, file: CorpusFile) -> None:
        self.source = ""
        self._file, self._parser = file, expat.ParserCreate()
        self._parser.StartElementHandler, self._parser.EndElementHandler = self._start, self._end
        self._parser.CharacterDataHandler = self._add
        # A declared default would be copied into every element, however long it is.
        self._parser.specified_attributes = True
        self._parser.EntityDeclHandler = self._parser.SkippedEntityHandler = self._refuse_entity
        self._open: list[str] = []
        self._done: list[_Unit] = []
        self._unit, self._language = _Unit(0), ""
        self._text: list[str] = []
        self._code: list[str] = []
        self._size = 0

    def units(self) -> Iterator[_Unit]:
        with explaining_unreadable(self._file.path), open_bytes(self._file.path, self._file.copy) as content:
            for block in itertools.chain(iter(lambda: content.read(2**18), b""), [b""]):
                try:
                    self._parser.Parse(block, not block)
                except expat.ExpatError as error:
                    cause = expat.ErrorString(error.code).replace("not well-formed (invalid token)", _INVALID_TOKEN)
                    self._refuse(f"not well-formed XML: {cause}, at column {error.offset + 1}.")
                except (ValueError, LookupError):
                    self._refuse("its encoding cannot be read. Export it as UTF-8 or UTF-16.")
                yield from self._done
                self._done.clear()

    def _start(self, name: str, attributes: Mapping[str, str]) -> None:
        name = name.rpartition(":")[2]
        if not self._open and name != "tmx":
            self._refuse(f"this XML begins with <{name[:40]}>, so it is not TMX.")
        self._open.append(name)
        if len(self._open) > _MOST_DEPTH:
            self._refuse(f"elements are nested more than {_MOST_DEPTH} deep.")
        if name == "header":
            self.source = attributes.get("srclang", "")
        elif name == "tu":
            self._unit = _Unit(self._parser.CurrentLineNumber)
        elif name == "tuv":
            self._language = attributes.get("xml:lang", attributes.get("lang", "")).lower().replace("_", "-")
            if not self._language:
                self._refuse("a <tuv> has no xml:lang.")
        elif name == "seg":
            self._text, self._code, self._size = [], [], 0

    def _add(self, text: str) -> None:
        if "seg" in self._open:
            (self._text if _CODES.isdisjoint(self._open) else self._code).append(text)
            self._size += len(text)
            if self._size > MAX_LINE_CHARACTERS:
                self._refuse(f"a segment has over {MAX_LINE_CHARACTERS:,} characters, which is the limit.")

    def _end(self, _: str) -> None:
        name = self._open.pop()
        if name in _CODES:
            code, self._code = "".join(self._code), []
            # A placeholder such as {0} stands for a word. Markup such as <br/> only separates words.
            if name == "ph":
                self._text.append(" " if not code or code.startswith(("<", "{\\", "\\")) else code)
        elif name == "seg":
            self._unit.segments.setdefault(self._language, " ".join("".join(self._text).split()))
        elif name == "tu":
            self._done.append(self._unit)

    def _refuse_entity(self, name: str, *_: object) -> NoReturn:
        self._refuse(f"the entity &{name[:40]}; is not one of XML's own, and others are never expanded.")

    def _refuse(self, problem: str) -> NoReturn:
        raise self._file.bad_row(self._parser.CurrentLineNumber, problem)
