"""XLIFF 1.2 and 2, with the states of Trados, memoQ and Phrase."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from sockeye_like.data.tables.columns import text_columns
from sockeye_like.data.tables.inline_codes import texts_of
from sockeye_like.data.tables.table import Rows, Table
from sockeye_like.data.tables.xml_stream import Element, read_units

_UNTRANSLATED = {"new", "needs-translation", "initial", "NotStarted"}
_CONFIRMED = {"translated", "reviewed", "final", "signed-off"}
_FUZZY = re.compile(
    r"needs-.*|fuzzy-match|mt-suggestion|tm-suggestion|leveraged-mt|[rR]ejected.*|Draft|Unconfirmed"
    r"|(Partially)?Edited|PreTranslated|AssembledFromFragments|MachineTranslated"
)
#: Phrase writes its codes into the text: {1} alone, and {1>around words<1}.
_PHRASE_CODE = re.compile(r"\{(\w{1,4})>|<(\w{1,4})\}|\{(\d{1,4})\}")


@dataclasses.dataclass
class _Segment:
    source: Element
    target: Element | None
    states: list[str]


def read_xliff(table: Table) -> Rows:
    columns, natives = text_columns(table), dict[str, str]()
    places: dict[tuple[str, str], list[int]] = {}
    for unit, around in read_units(table, ["xliff"], ["trans-unit", "unit", "tag"]):
        if unit.name == "tag":
            # Trados lists a file's codes in its header.
            natives |= {unit.get("id"): code.text() for code in unit.children("ph", "bpt", "st")}
            continue
        if unit.get("restype") == "x-gettext-domain-header":
            continue
        source = _inherited(around, "source-language", "srcLang")
        target = _inherited(around, "target-language", "trgLang")
        is_locked = _inherited([*around, unit], "translate") == "no"
        if unit.name == "unit":
            stored = (data for group in unit.children("originalData") for data in group.children("data"))
            natives = {data.get("id"): data.text() for data in stored}
        for segment in _segments_of_version_2(unit) if unit.name == "unit" else _segments_of_version_1(unit):
            line, sides = segment.source.line, [segment.source, segment.target]
            if not segment.source.text().strip():
                continue
            direction = source, target or (segment.target.get("xml:lang") if segment.target else "")
            if direction not in places:
                places[direction] = columns.choose_sides(table, *direction)
            if not places[direction]:
                table.leave_out(line, f"being from {direction[0] or 'any language'} to {direction[1] or 'any'}")
            elif reason := _fault(segment, is_locked):
                table.leave_out(line, reason)
            else:
                if "m:confirmed" in unit.attributes:
                    sides = [side and _with_phrase_codes(side) for side in sides]
                yield line, texts_of([sides[place] for place in places[direction]], natives)
            # Without languages asked for, the first pair of them stands for the file.
            if not (columns.given or all(columns.languages)) and places[direction] and all(direction):
                columns = dataclasses.replace(columns, languages=[direction[place] for place in places[direction]])


def _segments_of_version_1(unit: Element) -> Iterator[_Segment]:
    source, segmented, target = (next(iter(unit.children(name)), None) for name in ("source", "seg-source", "target"))
    states = [unit.get("mq:status"), "Unconfirmed" if unit.get("m:confirmed") == "0" else ""]
    if target:
        is_confirmed = unit.get("approved") == "yes" or target.get("state") in _CONFIRMED
        states += [] if is_confirmed else [target.get("state"), target.get("state-qualifier")]
    definitions = (definition for group in unit.children("seg-defs") for definition in group.children("seg"))
    levels = {definition.get("id"): definition.get("conf") or "Unconfirmed" for definition in definitions}
    sources, targets = _marked_segments(segmented), _marked_segments(target)
    # A tool that knows nothing of segments translates the unit whole.
    if sources and (targets or not target or not target.text().strip()):
        for key, part in sources.items():
            yield _Segment(part, targets.get(key), [*states, levels.get(key.replace("_x0020_", " "), "")])
    elif source:
        yield _Segment(source, target, [*states, *levels.values()])


def _marked_segments(element: Element | None) -> dict[str, Element]:
    marks = element.descendants() if element else ()
    return {mark.get("mid"): mark for mark in marks if mark.name == "mrk" and mark.get("mtype") == "seg"}


def _segments_of_version_2(unit: Element) -> Iterator[_Segment]:
    for segment in unit.children("segment"):
        for source in segment.children("source"):
            yield _Segment(source, next(iter(segment.children("target")), None), [segment.get("state")])


def _fault(segment: _Segment, is_locked: bool) -> str:
    """Why a segment is not a finished translation, or "" if it is one."""
    target = segment.target.text().strip() if segment.target else ""
    is_copy = target == segment.source.text().strip()
    if is_locked and (is_copy or not target):
        return "not to be translated"
    is_unfinished = any(state in _UNTRANSLATED or _FUZZY.fullmatch(state) for state in segment.states)
    if not target or (is_unfinished and is_copy) or _UNTRANSLATED.intersection(segment.states):
        return "untranslated"
    return "fuzzy" if is_unfinished else ""


def _inherited(elements: Sequence[Element], *attributes: str) -> str:
    return next((element.get(name) for element in reversed(elements) for name in attributes if element.get(name)), "")


def _with_phrase_codes(element: Element) -> Element:
    text, done, content = element.text(), 0, list[str | Element]()
    for code in _PHRASE_CODE.finditer(text):
        name, key = ("bx", "ex", "x")[(code.lastindex or 1) - 1], code[code.lastindex or 1]
        content += [text[done : code.start()], Element(name, {"id": key, "ctype": key}, element.line)]
        done = code.end()
    return dataclasses.replace(element, content=[*content, text[done:]])
