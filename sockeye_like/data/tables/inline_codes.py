"""The inline codes of TMX and XLIFF, written as the placeholders and tags that translate protects."""

import collections
import enum
import functools
import html
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from sockeye_like.data.tables.xml_stream import Element, without_control
from sockeye_like.tokenizers.markup import SpanKind
from sockeye_like.tokenizers.sentences import segmented
from sockeye_like.tokenizers.spans import find_spans

_HTML = set("a abbr b big cite code del em font i img ins kbd mark q s samp small span strong sub sup tt u var".split())
#: The HTML tag for a code's type, which is in lower case and without a prefix such as x-html-
_TAGS_OF_TYPES = {"bold": "b", "italic": "i", "underline": "u", "underlined": "u"} | {name: name for name in _HTML}
_BREAKS = {"lb", "pb", "br", "tab", "linebreak"}
#: A soft hyphen as Unicode, RTF, Word's XML and FrameMaker write it
_SOFT_HYPHEN = re.compile(r"\xad|\\-|<(\w+:)?(softHyphen|discHy)\s*/?>|<:hy?>", re.IGNORECASE)
_SPACE = re.compile(r"\s+|\\(tab|line|par|~) ?|<(\w+:)?(br|cr|tab)\b[^<>]*>")
_RTF = re.compile(r"\{\\|\\(?![nt]$)|\}$")
#: memoQ wraps the document's code in a tag of its own.
_MEMOQ_VALUE = re.compile(r'</?mq:[\w-]+ (?:[\w-]+="[^"]*" )*?val="([^"]*)"')
_MOST_CHARACTERS = 2000


class _Type(enum.Enum):
    OPENING = enum.auto()
    CLOSING = enum.auto()
    PLACEHOLDER = enum.auto()
    #: Formatting that has no partner
    EMPTY = enum.auto()


@dataclass(eq=False)
class _Code:
    type: _Type
    #: Matches it with the same code in the other language
    id: str
    #: Matches an opening code with its closing one
    pair: str
    #: What the document had in its place
    native: str
    #: Its spelling in the output. It is empty until that is settled, and for a code that is dropped.
    text: str = ""


_Part = str | _Code


def texts_of(segments: Sequence[Element | None], natives: Mapping[str, str] | None = None) -> list[str]:
    """The text of each side, with the same spelling for the same code. `natives` has the codes stored elsewhere."""
    contents = [segment.content if segment else [] for segment in segments]
    # Most segments are one piece of text.
    if all(len(content) == 1 and isinstance(content[0], str) for content in contents):
        return [" ".join(str(content[0]).split()) for content in contents]
    sides = [list(_parts(segment, natives or {})) if segment else [] for segment in segments]
    if all(isinstance(part, str) for side in sides for part in side):
        return list(map(_joined, sides))
    codes = [[part for part in side if isinstance(part, _Code)] for side in sides]
    ends = list(map(_closing_codes, codes))
    # A closing code is spelled after its opening one.
    starts = [[code for code in side if code not in closing] for side, closing in zip(codes, ends, strict=True)]
    partners = _partners(starts[0], starts[-1]) if len(sides) == 2 else {code: code for code in starts[0]}
    taken = set(re.findall(r"(?:\{|<[gx])(\d+)", " ".join(_native(part) for side in sides for part in side)))
    numbers = (number for number in map(str, itertools.count(1)) if number not in taken)
    matched = {*partners, *partners.values()}
    for code in itertools.chain(*starts):
        if _kind_of(code.native) is SpanKind.BLOCK:
            code.text = " "
        elif code in partners and partners[code] is not code:
            code.text = partners[code].text
        # Formatting on one side alone would teach a model to drop or invent tags.
        elif code in matched or code.type is _Type.PLACEHOLDER:
            code.text = _spelling(code, numbers)
    for closing, opening in itertools.chain.from_iterable(side.items() for side in ends):
        closing.text = re.sub(r"^<(\w+).*", r"</\1>", opening.text, flags=re.DOTALL)
    return _without_common_edges(list(map(_joined, sides)))


def _parts(element: Element, natives: Mapping[str, str]) -> Iterator[_Part]:
    for part in element.content:
        if isinstance(part, str):
            yield part
        elif part.name in ("g", "pc"):
            native, key = _native_of(part, natives), f"element {id(part)}"
            yield _Code(_Type.OPENING, part.get("id"), key, native)
            yield from _parts(part, natives)
            yield _Code(_Type.CLOSING, part.get("id"), key, "")
        elif part.name in ("bpt", "ept", "bx", "ex", "sc", "ec", "it"):
            opens = part.name in ("bpt", "bx", "sc") or part.get("pos") in ("begin", "open")
            pair = part.get("i") or part.get("rid") or part.get("startRef") or part.get("id")
            key = part.get("id") or part.get("x") or part.get("startRef")
            yield _Code(_Type.OPENING if opens else _Type.CLOSING, key, pair, _native_of(part, natives))
        elif part.name in ("ph", "x", "ut"):
            yield _standalone(part, _native_of(part, natives))
        elif part.name == "cp" and re.fullmatch("[0-9a-fA-F]{1,6}", part.get("hex")):
            yield without_control(int(part.get("hex"), 16)).encode(errors="replace").decode()
        # Trados and memoQ keep the text that a reviewer has deleted.
        elif part.get("mtype") != "x-sdl-deleted" and part.get("mq:tctype") != "del":
            yield from _parts(part, natives)


def _native_of(element: Element, natives: Mapping[str, str]) -> str:
    reference = element.get("dataRef") or element.get("dataRefStart") or element.get("id")
    content = "" if element.name in ("g", "pc") else "".join(part for part in element.content if isinstance(part, str))
    native = content or natives.get(reference) or element.get("equiv-text") or element.get("equiv")
    if len(native) > _MOST_CHARACTERS:
        return ""
    if wrapped := _MEMOQ_VALUE.match(native):
        native = wrapped[1]
    # Each format that a code has passed through may have escaped it once more.
    while native.startswith("&") and native != (unescaped := html.unescape(native)):
        native = unescaped
    kind = re.split("[-:]", element.get("subType") or element.get("ctype") or element.get("type"))[-1].lower()
    if kind in _BREAKS:
        return " "
    return f"<{_TAGS_OF_TYPES[kind]}>" if kind in _TAGS_OF_TYPES and not native.startswith("<") else native


def _standalone(element: Element, native: str) -> _Part:
    """A code that stands for characters gives way to them."""
    if _SOFT_HYPHEN.fullmatch(native):
        return ""
    kind = _kind_of(native)
    # No sentence that a model is given runs across a block tag.
    if kind is SpanKind.BLOCK or _SPACE.fullmatch(native):
        return " "
    # A brace alone ends a group of RTF.
    if len(native) == 1 and not native.isdecimal() and native != "}":
        return native
    is_formatting = kind in (SpanKind.OPENING, SpanKind.CLOSING) or _RTF.match(native)
    return _Code(_Type.EMPTY if is_formatting else _Type.PLACEHOLDER, element.get("id") or element.get("x"), "", native)


@functools.lru_cache(4096)
def _kind_of(native: str) -> SpanKind | None:
    """The kind of span that translate would protect it as, or None unless it is exactly one span."""
    spans = find_spans(native)
    return spans[0].kind if len(spans) == 1 and spans[0].text == native else None


def _spelling(code: _Code, numbers: Iterator[str]) -> str:
    """A code keeps the document's spelling if translate protects that and users may send it. Others are numbered."""
    kind, tag = _kind_of(code.native), re.match(r"</?(\w+)[\s/>]", code.native)
    is_html = bool(kind and tag and tag[1].lower() in _HTML)
    if code.type is _Type.PLACEHOLDER:
        is_usual = is_html or (kind in (SpanKind.WORD, SpanKind.SIGN) and not code.native.startswith("<"))
        return code.native if is_usual else f"{{{next(numbers)}}}"
    if code.type is _Type.EMPTY:
        return code.native if is_html else f"<x{next(numbers)}/>"
    if code.type is _Type.OPENING:
        return code.native if is_html and kind is SpanKind.OPENING else f"<g{next(numbers)}>"
    return code.native if is_html and kind is SpanKind.CLOSING else f"</g{next(numbers)}>"


def _closing_codes(codes: Sequence[_Code]) -> dict[_Code, _Code]:
    """Maps each closing code to its opening one."""
    opened, found = collections.defaultdict[str, list[_Code]](list), {}
    for code in codes:
        if code.type is _Type.OPENING:
            opened[code.pair].append(code)
        elif code.type is _Type.CLOSING and opened[code.pair]:
            found[code] = opened[code.pair].pop()
    return found


def _partners(source: Sequence[_Code], target: Sequence[_Code]) -> dict[_Code, _Code]:
    """Maps the target's codes to the source's. Ids are optional, and some tools count each side by itself."""
    keys: list[Callable[[_Code], object]] = [
        lambda code: (code.id, code.native),
        lambda code: code.native or code,
        # Two placeholders that translate protects as they are do not become one.
        lambda code: code.id if code.id and _kind_of(code.native) is not SpanKind.WORD else code,
        lambda code: code.native,
    ]
    partners: dict[_Code, _Code] = {}
    for key in keys:
        taken, waiting = set(partners.values()), collections.defaultdict[object, list[_Code]](list)
        for code in reversed(source):
            if code not in taken:
                waiting[code.type, key(code)].append(code)
        for code in target:
            if code not in partners and (candidates := waiting[code.type, key(code)]):
                partners[code] = candidates.pop()
    return partners


def _without_common_edges(texts: list[str]) -> list[str]:
    """Tags around a whole sentence never reach the model in decoding, which only copies them."""
    if not (all(text.startswith("<") for text in texts) or all(text.endswith(">") for text in texts)):
        return texts
    lines = [segmented(text, find_spans(text), splits=False, language=None) for text in texts]
    edges = {tuple(glue.replace(" ", "") for glue in line.glue) for line in lines}
    if len(edges) == 1 and len(lines[0].sentences) == 1:
        return [line.sentences[0].original for line in lines]
    return texts


def _native(part: _Part) -> str:
    return part if isinstance(part, str) else part.native


def _joined(parts: Sequence[_Part]) -> str:
    return " ".join("".join(part if isinstance(part, str) else part.text for part in parts).split())
