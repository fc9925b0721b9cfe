"""Giving the spans of a translation the white space that they had in the source.

Beside a word, a span gets the source's spacing. Beside punctuation, and in a script without spaces, the model decides
whether there is any, as in the French "l'{x}" and "{x} :".
"""

from collections.abc import Sequence
from typing import NamedTuple

import regex

from sockeye_like.core.languages import IN_WORD
from sockeye_like.tokenizers.markup import Span, SpanKind, parse
from sockeye_like.tokenizers.sentences import Sentence
from sockeye_like.tokenizers.spans import CASED

_IS_IN_WORD, _IS_CASED = regex.compile(IN_WORD).match, regex.compile(CASED).match
_CONTEXT = 20
_LEFT, _RIGHT = 0, 1


class _Side(NamedTuple):
    space: str
    #: Whether a word touches the span
    is_joined: bool


def with_spaces(sentence: Sentence, parts: Sequence[str | Span]) -> str:
    """Joins a translation's text and spans."""
    items, spaces = list[str | Span](), [""]
    for part in parts:
        if isinstance(part, Span):
            items, spaces = [*items, part], [*spaces, ""]
        elif text := part.strip():
            before, _, after = part.partition(text)
            spaces[-1:] = [spaces[-1] + before, after]
            items.append(text)
        else:
            spaces[-1] += part
    texts = [item.text if isinstance(item, Span) else item for item in items]
    for place, (left, right, space) in enumerate(zip(items, items[1:], spaces[1:], strict=False)):
        if isinstance(left, Span) and isinstance(right, Span):
            space = _between(sentence.original, left, right, space)
        elif isinstance(left, Span):
            following = "".join(map(str.__add__, texts[place + 1 : place + 4], spaces[place + 2 :]))
            space = _beside(sentence.original, left, _RIGHT, following[:_CONTEXT], space)
        elif isinstance(right, Span):
            space = _beside(
                sentence.original, right, _LEFT, "".join(texts[max(0, place - 2) : place + 1])[-_CONTEXT:], space
            )
        texts[place] += space
    return "".join(texts)


def _side(source: str, span: Span, side: int) -> _Side:
    outward = source[span.end :] if side == _RIGHT else source[: span.start][::-1]
    space = outward[: len(outward) - len(outward.lstrip())]
    return _Side(space if side == _RIGHT else space[::-1], bool(_IS_CASED(outward)))


def _is_inner(span: Span, side: int) -> bool:
    return span.kind is (SpanKind.OPENING if side == _RIGHT else SpanKind.CLOSING)


def _between(source: str, left: Span, right: Span, written: str) -> str:
    if left.end <= right.start and not source[left.end : right.start].strip():
        return source[left.end : right.start]
    after, before = _side(source, left, _RIGHT).space, _side(source, right, _LEFT).space
    if _is_inner(left, _RIGHT) or _is_inner(right, _LEFT):
        return after if _is_inner(left, _RIGHT) else before
    # Two that have come together must not be read as one.
    return after or before or written or " " * (SpanKind.WORD in (left.kind, right.kind))


def _beside(source: str, span: Span, side: int, text: str, written: str) -> str:
    """The space between a span and the `text` on that side of it, where the model has `written` one or none."""
    space, is_joined = _side(source, span, side)
    is_word = bool(_IS_IN_WORD(text[0] if side == _RIGHT else text[-1]))
    if _is_inner(span, side) or (space and (written or is_word)):
        return space
    if span.kind in (SpanKind.OPENING, SpanKind.CLOSING):
        # The space may be on the inside, as in "a<b> word</b>".
        return "" if not space and _side(source, span, 1 - side).space else written
    if (is_joined and is_word) or (span.kind is SpanKind.SIGN and not space and (side == _LEFT or not is_word)):
        return ""
    return written or " " * _runs_on(span, side, text)


def _runs_on(span: Span, side: int, text: str) -> bool:
    """Whether the two would be read as something else, as a URL would with the text after it."""
    together = {part.text for part in parse(span.text + text if side == _RIGHT else text + span.text)}
    return span.kind is SpanKind.WORD and not together.issuperset(part.text for part in parse(span.text))
