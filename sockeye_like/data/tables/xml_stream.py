"""Reading XML one unit at a time. No entity is expanded and nothing is fetched."""

import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NoReturn
from xml.parsers import expat

from sockeye_like.data.tables.table import Table
from sockeye_like.storage.lines import MAX_LINE_CHARACTERS, read_text_blocks

_MOST_DEPTH, _MOST_CHARACTERS = 100, 5 * MAX_LINE_CHARACTERS
_DECLARATION = rb"""^\s*<\?xml[^>]*encoding\s*=\s*["']([\w.:-]+)"""
#: Tools write control characters and halves of surrogate pairs, which XML forbids even as references.
_SUSPECT = re.compile(r"[&\x01-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff](?:(?<!&)|#(?:x([0-9a-fA-F]{1,8})|([0-9]{1,8}));)")
#: What Word means by them: breaks, and a hyphen that does not break. The others stand for no text.
_CONTROLS = {0x07: " ", 0x0B: " ", 0x0C: " ", 0x0E: " ", 0x1E: "-"}
#: A character that Unicode reserves for a program's internal use
_CLEANED = "\ufdd0"


@dataclass(slots=True)
class Element:
    #: Without its namespace's prefix
    name: str
    attributes: dict[str, str]
    line: int
    #: Only within a unit do elements keep their content.
    content: list["str | Element"] = field(default_factory=list)

    def get(self, attribute: str) -> str:
        return self.attributes.get(attribute, "")

    def children(self, *names: str) -> list["Element"]:
        return [part for part in self.content if isinstance(part, Element) and part.name in names]

    def descendants(self) -> Iterator["Element"]:
        for part in self.content:
            if isinstance(part, Element):
                yield part
                yield from part.descendants()

    def text(self) -> str:
        return "".join(part if isinstance(part, str) else part.text() for part in self.content)


#: An element with all its content, and the elements around it, from the root on
Unit = tuple[Element, tuple[Element, ...]]


def read_units(table: Table, roots: Collection[str], names: Collection[str]) -> Iterator[Unit]:
    """The outermost elements that have one of the `names`."""
    return _Reader(table, roots, names).units()


def without_control(code: int) -> str:
    """The text for a character's number."""
    is_forbidden = (code < 0x20 and code not in (9, 10, 13)) or code in (0xFFFE, 0xFFFF) or code > 0x10FFFF
    return _CONTROLS.get(code, "") if is_forbidden else chr(code)


class _Reader:
    def __init__(self, table: Table, roots: Collection[str], names: Collection[str]) -> None:
        self._table, self._roots, self._names = table, roots, names
        self._parser = parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler, parser.buffer_text = self._add, True
        # A declared default would be copied into every element, however long it is.
        parser.specified_attributes = True
        parser.EntityDeclHandler = parser.SkippedEntityHandler = self._refuse_entity
        self._around: list[Element] = []
        #: The current unit, and its open elements
        self._open: list[Element] = []
        self._done: list[Unit] = []
        #: The characters since the parser was last outside of any unit or tag
        self._size = 0
        self._is_cleaned = False

    def units(self) -> Iterator[Unit]:
        table = self._table
        blocks = read_text_blocks(table.path, table.declared_encoding(_DECLARATION), table.copy)
        for block in itertools.chain(filter(None, _well_formed(blocks)), [""]):
            self._size += len(block)
            try:
                self._parser.Parse(block, not block)
            except expat.ExpatError as error:
                cause = expat.ErrorString(error.code).replace("not well-formed (invalid token)", "a bare & or <")
                self._refuse(f"not well-formed XML: {cause}, at column {error.offset + 1}.")
            if self._size > _MOST_CHARACTERS:
                self._refuse(f"an entry has over {_MOST_CHARACTERS:,} characters, which is the limit.")
            yield from self._done
            self._done.clear()

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        element = Element(name.rpartition(":")[2], attributes, self._parser.CurrentLineNumber)
        if len(self._around) + len(self._open) >= _MOST_DEPTH:
            self._refuse(f"elements are nested more than {_MOST_DEPTH} deep.")
        if self._open:
            self._open[-1].content.append(element)
            self._open.append(element)
            return
        if not self._around and element.name not in self._roots:
            self._refuse(f"this XML begins with <{element.name[:40]}>, not <{next(iter(self._roots))}>.")
        (self._open if element.name in self._names else self._around).append(element)
        self._size, self._is_cleaned = 0, False

    def _add(self, text: str) -> None:
        if not self._open:
            self._size = 0
            return
        if _CLEANED in text:
            text, self._is_cleaned = text.replace(_CLEANED, ""), True
        self._open[-1].content.append(text)

    def _end(self, _: str) -> None:
        if len(self._open) == 1:
            self._done.append((self._open[0], tuple(self._around)))
            if self._is_cleaned:
                self._table.count(self._open[0].line, "cleaned of characters that XML forbids")
        (self._open or self._around).pop()

    def _refuse_entity(self, name: str, *_: object) -> NoReturn:
        self._refuse(f"the entity &{name[:40]}; is not one of XML's own, and others are never expanded.")

    def _refuse(self, problem: str) -> NoReturn:
        raise self._table.bad_row(self._parser.CurrentLineNumber, problem)


def _well_formed(blocks: Iterator[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        text = rest + block
        # A block must not end within a reference, or between the two of a surrogate pair.
        end = max(text.rfind(">"), text.rfind(" "), len(text) - MAX_LINE_CHARACTERS) + 1
        text, rest = text[:end], text[end:]
        yield _cleaned(text)
    yield _cleaned(rest)


def _cleaned(text: str) -> str:
    def replacement(match: re.Match[str]) -> str:
        code = int(match[1], 16) if match[1] else int(match[2]) if match[2] else ord(match[0])
        if 0xD800 <= code <= 0xDFFF:
            return chr(code)
        return match[0] if [code] == list(map(ord, plain := without_control(code))) else _CLEANED + plain

    text, count = _SUSPECT.subn(replacement, text)
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace") if count else text
