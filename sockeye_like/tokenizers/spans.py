"""The parts of a line that must come through translation as they are: markup, and all that must not be torn from it."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import regex

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import IN_WORD
from sockeye_like.tokenizers.markup import Span, SpanKind, parse

#: A letter or digit that a span may be joined to. Other scripts attach whole words, such as particles.
CASED = r"[\p{Lu}\p{Ll}\p{N}]"
NUMBER = r"\p{Sc}?\d++(?:[.,:\xa0\u202f]\d++)*+[%\p{Sc}]?"
#: What `blanked` has in place of each character of a span. No text has these.
BLANK, _TAG, _WORD, _RAISED, _LOWERED = "\0\1\2\3\4"
_SCRIPTS = {"sup": _RAISED, "sub": _LOWERED}
_BESIDE = f"[{_TAG}{_WORD}{_RAISED}{_LOWERED}]"
_ATTACHED = regex.compile(
    # A number beside a tag, an ending or a unit as in {n}th, and what an index or an exponent belongs to
    rf"(?<={_BESIDE}){NUMBER}|(?:(?=\p{{Sc}})|(?<![\d\p{{Sc}}]|\d[.,:\xa0\u202f])){NUMBER}(?={_BESIDE})"
    rf"|(?<={_WORD})(?:{CASED}{{1,2}}(?!{IN_WORD})|_(?={_WORD}))|(?<={_LOWERED}){CASED}++"
    rf"|(?<!{IN_WORD})(?:{CASED}{{1,2}}(?=[{_WORD}{_RAISED}])|{CASED}++(?={_LOWERED}))"
)
_TO_A_NEIGHBOR, _NEIGHBOR = rf"[\s.,:\p{{Sc}}{_TAG}]*+", rf"[\d{_WORD}{_RAISED}{_LOWERED}]"
#: A number such as 1,000 would mean another in many languages, so the model must write it even if it touches a tag.
#: Beside a further number it stays, since the two might change their tags or run together.
_WITH_THOUSANDS = regex.compile(
    rf"(?=\p{{Sc}}?\d{{1,3}}[.,]\d{{3}}(?!\d))(?<!{_NEIGHBOR}{_TO_A_NEIGHBOR})(?>{NUMBER})(?!{_TO_A_NEIGHBOR}{_NEIGHBOR})"
)
#: It has no attribute, is not the whole line, and touches no text that it might open.
_BARE_TAG = regex.compile(r"<[a-zA-Z][\w\-]*>(?![\w<]|\Z(?<=\A<[\w\-]+>))")
_INLINE_TAGS = set(
    "a abbr b big cite code del em font i ins kbd label mark q s samp small span strong sub sup tt u var wbr".split()
)
#: In reST these are the names of parameters.
_RST, _ONE_WORD = regex.compile(r"``|:`"), regex.compile(r"(?<![\w*])\*\w{1,40}\*(?![\w*])")
_PATTERN_SECONDS, _MOST_DEPTH, _LETTERS_OF_AN_INDEX = 5, 100, 3
_compiled = functools.lru_cache(64)(regex.compile)


def placeholder(number: int) -> str:
    """What a model sees in place of a sentence's word-like span with that number, from 0."""
    return f"X{number + 1}"


def find_spans(
    line: str,
    patterns: Sequence[str] = (),
    is_html: bool = False,
    in_prose: Callable[[str], Iterable["regex.Match[str]"]] = lambda _: (),
) -> list[Span]:
    """The spans in their order.

    The user's `patterns` match anywhere, and make one span with those that they overlap. `in_prose` finds further
    ones in the `blanked` line.
    """
    custom = _words(match for pattern in patterns for match in _matches(pattern, line))
    spans = _merged(line, [*custom, *parse(line, is_html)], if_touching=False)
    if not is_html and _RST.search(line):
        openings = (span for span in spans if span.name == "*" and span.kind is SpanKind.OPENING)
        names = _words(filter(None, (_ONE_WORD.match(line, span.start) for span in openings)))
        spans = _merged(line, [*spans, *names], if_touching=False)
    spans = _with_whole_elements(line, spans if is_html else _with_names_in_brackets(line, spans))
    spans = _merged(line, [*spans, *_words(in_prose(blanked(line, spans)))])
    return spans and _merged(line, [*spans, *_words(_ATTACHED.finditer(_to_translate(line, spans, _fill)))])


def blanked(line: str, spans: Iterable[Span], fill: Callable[[Span], str] | None = None) -> str:
    """The line at its length, with `fill`'s character or else `BLANK` all over each span."""
    parts, done = [], 0
    for span in spans:
        parts += [line[done : span.start], (fill(span) if fill else BLANK) * len(span.text)]
        done = span.end
    return "".join(parts) + line[done:]


def partners(spans: Sequence[Span]) -> dict[Span, Span]:
    """From each opening tag to its closing one, and back. Those that would cross others are left without."""
    pairs, opened = {}, list[Span]()
    for span in spans:
        if span.kind is SpanKind.OPENING and len(opened) < _MOST_DEPTH:
            opened.append(span)
        elif span.kind is SpanKind.CLOSING and span.name in (names := [tag.name for tag in opened[::-1]]):
            del opened[len(opened) - names.index(span.name) :]
            opening = opened.pop()
            pairs[opening], pairs[span] = span, opening
    return pairs


def _fill(span: Span) -> str:
    if span.kind is SpanKind.SIGN and span.name in _SCRIPTS:
        return _SCRIPTS[span.name]
    return _WORD if span.kind is SpanKind.WORD else _TAG if span.name and span.kind is not SpanKind.BLOCK else BLANK


def _to_translate(line: str, spans: Iterable[Span], fill: Callable[[Span], str]) -> str:
    """As `blanked`, with letters in place of the numbers that count as words."""
    return _WITH_THOUSANDS.sub(lambda number: "n" * len(number[0]), blanked(line, spans, fill))


def _words(matches: Iterable["regex.Match[str]"]) -> list[Span]:
    return [Span(match[0], SpanKind.WORD, match.start()) for match in matches]


def _with_names_in_brackets(line: str, spans: list[Span]) -> list[Span]:
    """What is not HTML and is never closed takes a word's place, as in "Press <Enter>"."""
    tags = _INLINE_TAGS | {span.name for span in spans if span.kind is SpanKind.CLOSING}
    return [
        Span(span.text, SpanKind.WORD, span.start)
        if span.kind is SpanKind.OPENING and span.name not in tags and _BARE_TAG.match(line, span.start)
        else span
        for span in spans
    ]


def _with_whole_elements(line: str, spans: list[Span]) -> list[Span]:
    """An element with nothing to translate in it becomes one span, and so does an index or an exponent."""
    if not (pairs := partners(spans)):
        return spans
    prose, result = blanked(line, spans), list[Span]()
    words = _to_translate(line, spans, lambda span: _SCRIPTS.get(span.name) or _fill(span))
    letters = [0, *itertools.accumulate(map(str.isalpha, words))]
    for span in spans:
        result.append(span)
        if span.kind is not SpanKind.CLOSING or not (opening := pairs.get(span)):
            continue
        is_script = span.name in _SCRIPTS
        if letters[span.start] - letters[opening.end] > _LETTERS_OF_AN_INDEX * is_script:
            continue
        first = next(place for place in reversed(range(len(result))) if result[place] is opening)
        inner = [part.kind for part in result[first + 1 : -1]]
        if set(inner) <= {SpanKind.WORD, SpanKind.SIGN}:
            is_word = SpanKind.WORD in inner or prose[opening.end : span.start].strip(f"{BLANK} ")
            is_ordered = any(part.is_positional for part in result[first:])
            kind = SpanKind.WORD if is_ordered or (is_word and not is_script) else SpanKind.SIGN
            result[first:] = [_union(line, result[first:], kind, span.name)]
    return result


def _merged(line: str, spans: Iterable[Span], if_touching: bool = True) -> list[Span]:
    """Spans that overlap become one word. With `if_touching`, so does a word with the words and indices beside it."""

    def clings(span: Span) -> bool:
        return span.kind is SpanKind.WORD or _fill(span) in _SCRIPTS.values()

    groups, end = list[list[Span]](), 0
    for span in sorted(spans, key=lambda span: (span.start, -len(span.text))):
        touches = if_touching and groups and span.start == end and groups[-1][0].kind is SpanKind.WORD and clings(span)
        if span.start < end or touches:
            groups[-1].append(span)
        else:
            groups.append([span])
        end = max(end, span.end)
    return [
        group[0] if all(span.end <= group[0].end for span in group) else _union(line, group, SpanKind.WORD)
        for group in groups
    ]


def _union(line: str, spans: Sequence[Span], kind: SpanKind, name: str = "") -> Span:
    start, end = spans[0].start, max(span.end for span in spans)
    branches = tuple(branch for span in spans for branch in span.branches)
    return Span(line[start:end], kind, start, name, any(span.is_positional for span in spans), branches)


def _matches(pattern: str, line: str) -> list["regex.Match[str]"]:
    try:
        matches = list(_compiled(pattern).finditer(line, timeout=_PATTERN_SECONDS))
    except TimeoutError as error:
        raise UserError(
            f"--protect-pattern {pattern} takes over {_PATTERN_SECONDS} s on a line. Simplify it."
        ) from error
    return [match for match in matches if match[0].strip() and "\n" not in match[0]]
