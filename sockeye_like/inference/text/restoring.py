"""Putting a sentence's spans back into the translation of its masked text."""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import regex
from numpy.typing import NDArray

from sockeye_like.core.languages import UNIT, unspaced_characters
from sockeye_like.inference.text.requests import Request
from sockeye_like.inference.text.spacing import with_spaces
from sockeye_like.inference.text.translator import Translator
from sockeye_like.tokenizers.markup import Span, SpanKind, parse
from sockeye_like.tokenizers.sentences import Sentence
from sockeye_like.tokenizers.spans import blanked, partners, placeholder

#: (units of the translation, units of the source): how much log-probability the former owes to the latter
Alignment = NDArray[np.float64]

_PLACEHOLDER = regex.compile(r"X ?(\d{1,4})(?!\d)")
#: What a model must not add to its text
_MADE_UP = regex.compile(r"[<{}`]|\b[Xx] ?\d")
#: Where something was taken out, marked by a character that no text has
_HOLE, _HOLE_BEFORE_SIGN = (regex.compile(rf" *\0[ \0]*{after}") for after in ("", "(?=[.,;:!?])"))
#: With less than this, a word is thought to translate nothing in particular.
_LEAST_ALIGNMENT = 1.0
#: With this share of its alignment on a placeholder, a word is what the model has made of that.
_LEAST_SHARE = 0.3
#: The weight of being at a similar place in the sentence, which decides where the model tells nothing
_BY_PLACE = 0.02
#: What a further unit within a pair of tags must gain
_COST_OF_A_UNIT = 0.1
#: A placeholder is known to translate its own, so it outweighs many words in placing the tags around it.
_PINNED = 10
#: The name of a Markdown link's two spans
_LINK = "["
_TAGS = (SpanKind.OPENING, SpanKind.CLOSING)
#: A longer source is not aligned, since the work grows with the square of its length.
_MOST_UNITS = 150


def as_written(sentence: Sentence, translation: str) -> str | None:
    """A translation of the unmasked text, with the source's spaces around its spans. None if it has broken one."""
    waiting = collections.defaultdict[str, list[Span]](list)
    for span in reversed(sentence.spans):
        waiting[span.text].append(span)
    parts: list[str | Span] = []
    for number, text in enumerate(
        regex.split(f"({'|'.join(map(_whole, sorted(waiting, key=len)[::-1]))})", translation)
    ):
        if number % 2 and not waiting[text]:
            return None
        parts.append(waiting[text].pop() if number % 2 else text)
    found, prose = [part for part in parts if isinstance(part, Span)], "".join(parts[::2])  # type: ignore[arg-type]
    given, pairs = blanked(sentence.original, sentence.spans), partners(sentence.spans)
    for in_order in ([span for span in found if span.is_positional], [span for span in found if span.kind in _TAGS]):
        if in_order != sorted(in_order, key=lambda span: span.start):
            return None
    has_empty_pair = any(
        pairs.get(first) is second and not str(between).strip()
        for first, between, second in zip(found, parts[2::2], found[1:], strict=False)
    )
    if any(waiting.values()) or has_empty_pair or len(_MADE_UP.findall(prose)) > len(_MADE_UP.findall(given)):
        return None
    # There is no telling a link's own brackets from others.
    if any(span.name == _LINK for span in found) and {"[", "]"}.intersection(given + prose):
        return None
    return with_spaces(sentence, parts) if _is_nested_as_given(sentence, parts) else None


def _whole(text: str) -> str:
    before = r"(?<![a-zA-Z0-9]|\d[.,])" if text[0].isalnum() else ""
    return before + regex.escape(text) + (r"(?![a-zA-Z0-9]|[.,]\d)" if text[-1].isalnum() else "")


def restored(
    sentence: Sentence,
    translation: str,
    align: Callable[[str], Alignment],
    recase: Callable[[str], str] = str,
    prefix: str = "",
) -> str:
    """`align` is asked only where the placeholders do not settle it. `recase` applies to all but the spans.

    No lost placeholder goes into the `prefix` that the translation was made to begin with.
    """
    words = [span for span in sentence.spans if span.kind is SpanKind.WORD]
    text, present = _tidied(translation, sentence, len(words))
    layout = _Layout(sentence, text)
    missing = [number for number in range(len(words)) if number not in present]
    if missing or len(words) < len(sentence.spans):
        layout.place(align(text), {words[number]: placeholder(number) for number in missing}, len(UNIT.findall(prefix)))
    positional = iter([span for span in words if span.is_positional])
    filled = [next(positional) if span.is_positional else span for span in (words[number] for number in layout.order())]
    parts: list[str | Span] = []
    for part in layout.parts():
        if isinstance(part, Span):
            parts.append(part)
            continue
        first, *rest = map(recase, layout.placeholder.split(part)[::2])
        parts.append(first)
        for after in rest:
            parts += [filled.pop(0), after]
    if not _is_nested_as_given(sentence, parts):
        # No range of words suits the model's order, so the spans take the source's.
        in_order = iter(sentence.spans)
        parts = [next(in_order) if isinstance(part, Span) else part for part in parts]
    return with_spaces(sentence, parts)


def _is_nested_as_given(sentence: Sentence, parts: Sequence[str | Span]) -> bool:
    """Whether each whole element, such as ``<b>{name}</b>``, is still within the same tags."""

    def parents(spans: Iterable[str | Span]) -> Iterator[tuple[Span, tuple[Span, ...]]]:
        opened = list[Span]()
        for span in (span for span in spans if isinstance(span, Span)):
            if span.kind is SpanKind.WORD and "</" in span.text:
                yield span, tuple(opened)
            elif span.kind in _TAGS:
                opened = opened[:-1] if opened and pairs.get(span) is opened[-1] else [*opened, span]

    pairs = partners(sentence.spans)
    return dict(parents(parts)) == dict(parents(sentence.spans))


def word_alignment(translator: Translator, request: Request, translation: str) -> Alignment:
    """Which words of a translation come from which words of its source, by any model on any engine.

    Each word of the source is left out in turn, and the words of the translation that become unlikely are aligned to it
    (Li et al., 2019). A sentence that is too long gets zeros.
    """
    text, target = request.text, translator.tokenizers.target
    sources, units = list(UNIT.finditer(text)), UNIT.findall(translation)
    result = np.zeros((len(units), len(sources)))
    if not (tokens := target.splitter.split(translation)) or len(sources) > _MOST_UNITS:
        return result
    variants = [text, *(text[: word.start()] + text[word.end() :] for word in sources)]
    pairs = [(dataclasses.replace(request, text=variant), tokens) for variant in variants]
    if not (rows := [row[: len(tokens)] for row in translator.token_log_probabilities(pairs)]):
        return result
    losses = np.nan_to_num(np.array(rows[0]) - np.array(rows[1:]), posinf=0).T
    # Tokens and units meet in their counts of characters, spaces aside.
    token_ends = [len("".join(target.splitter.join(tokens[: end + 1]).split())) for end in range(len(tokens))]
    unit_ends = np.cumsum(list(map(len, units)))
    for token_losses, (start, end) in zip(losses, itertools.pairwise([0, *token_ends]), strict=True):
        first, last = np.searchsorted(unit_ends, [start, max(start, end - 1)], "right").clip(max=len(units) - 1)
        result[first : last + 1] += token_losses
    return result.clip(min=0)


def _tidied(translation: str, sentence: Sentence, count: int) -> tuple[str, set[int]]:
    """Remove repeated placeholders, and spans that would be there too often. Also returns the numbers in use."""
    span_texts, present = {span.text for span in sentence.spans}, set[int]()
    span_texts |= {part.text for span in sentence.spans for part in parse(span.text)}
    for span in reversed(list(parse(translation, is_html=True))):
        if (span.name or span.text in span_texts) and not _PLACEHOLDER.fullmatch(span.text):
            translation = f"{translation[: span.start]}\0{translation[span.end :]}"

    def once(match: "regex.Match[str]") -> str:
        number = int(match[1]) - 1
        is_known = 0 <= number < count
        # It may be the source's text, as in "BOX 1".
        if match[0] in sentence.masked and (" " in match[0] or not is_known):
            return match[0]
        if number in present or not is_known:
            return "\0"
        present.add(number)
        return placeholder(number)

    text = _PLACEHOLDER.sub(
        once, regex.sub(r"\bx(?=\d)", "x" if regex.search(r"x\d", sentence.masked) else "X", translation)
    )
    return _HOLE.sub(" ", _HOLE_BEFORE_SIGN.sub("", text)).strip(), present


def _needs_space(unit: str) -> bool:
    return unit[0].isalnum() and not unspaced_characters(unit)


class _Layout:
    """The units of a translation, and what goes in the gaps between them. Gap n lies before unit n."""

    def __init__(self, sentence: Sentence, text: str) -> None:
        numbers = range(1, sum(span.kind is SpanKind.WORD for span in sentence.spans) + 1)
        self.placeholder = regex.compile(rf"X({'|'.join(map(str, numbers)) or '(?!)'})(?!\d)")
        matches = list(UNIT.finditer(text))
        self._units = [match[0] for match in matches]
        ends = [0, *(match.end() for match in matches)]
        self._spaces = [*(text[end : match.start()] for end, match in zip(ends, matches, strict=False)), ""]
        #: The spans in each gap, in their order
        self._inserted: list[list[Span]] = [[] for _ in self._spaces]
        self._sentence, self._pairs = sentence, partners(sentence.spans)
        sources = list(UNIT.finditer(sentence.masked))
        starts, source_ends = [match.start() for match in sources], [match.end() for match in sources]
        #: For each span, the gap of the source that it is in. A tag within a word goes around all of it.
        self._gap_of = {
            span: bisect.bisect_left(starts, place)
            if span.kind is SpanKind.CLOSING
            else bisect.bisect_right(source_ends, place)
            for span, place in zip(sentence.spans, sentence.places, strict=True)
        }
        self._shares = np.zeros((len(matches), len(sources)))

    def place(self, alignment: Alignment, missing: dict[Span, str], fixed_units: int) -> None:
        rows, columns = ((np.arange(size) + 0.5) / max(1, size) for size in alignment.shape)
        nearness = np.exp(-abs(rows[:, None] - columns) * max(alignment.shape) / 2)
        # An article relies on its noun too, but far less than the noun's own translation does.
        alignment = alignment * (alignment / alignment.max(0, initial=1e-9)) ** 2
        self._shares = alignment / (alignment.sum(1, keepdims=True) + _LEAST_ALIGNMENT)
        self._shares += _BY_PLACE * nearness / nearness.sum(1, keepdims=True)
        words = [span for span in self._sentence.spans if span.kind is SpanKind.WORD]
        for row, unit in enumerate(self._units):
            if match := self.placeholder.search(unit):
                self._pin(row, words[int(match[1]) - 1])
        for span, name in missing.items():
            self._take_over(span, name, min(fixed_units, len(self._units)))
        self._inserted = [[] for _ in self._spaces]
        # A tag whose partner is in another sentence is a wall, which no other tag may pass.
        first, between, depth = 0, list[Span](), 0
        for span in (span for span in self._sentence.spans if span.kind is not SpanKind.WORD):
            if span in self._pairs:
                depth += 1 if span.kind is SpanKind.OPENING else -1
            if depth or span.kind is SpanKind.SIGN or span in self._pairs:
                between.append(span)
                continue
            wall = self._best_gap(self._gap_of[span], range(first, len(self._units) + 1))
            self._nest(between, first, wall)
            self._inserted[wall].append(span)
            first, between = wall, []
        self._nest(between, first, len(self._units))

    def order(self) -> list[int]:
        """The numbers of the placeholders, in the order of the translation."""
        return [int(number) - 1 for unit in self._units for number in self.placeholder.findall(unit)]

    def parts(self) -> list[str | Span]:
        """A gap's space goes on each side of its spans, except inside of tags."""
        parts: list[str | Span] = []
        for unit, space, spans in zip([*self._units, ""], self._spaces, self._inserted, strict=True):
            is_inside = False
            for span in spans:
                parts += ["" if is_inside or span.kind is SpanKind.CLOSING else space, span]
                is_inside = span.kind is SpanKind.OPENING
            parts.append(unit if is_inside else space + unit)
        return parts

    def _pin(self, row: int, span: Span) -> None:
        self._shares[row] = 0
        self._shares[row, min(self._gap_of[span], self._shares.shape[1] - 1)] = _PINNED

    def _take_over(self, span: Span, name: str, first: int) -> None:
        """The placeholder replaces what the model has made of it or, where that is nothing, goes where it fits."""
        column = min(self._gap_of[span], self._shares.shape[1] - 1)
        shares = self._shares[:, column]
        rows = [
            row
            for row, unit in enumerate(self._units)
            if row >= first and unit[0].isalnum() and not self.placeholder.search(unit)
            if self._shares[row].argmax() == column and shares[row] > _LEAST_SHARE
        ]
        if rows:
            start = max(rows, key=lambda row: shares[row])
            end = start + 1
            while start - 1 in rows:
                start -= 1
            while end in rows:
                end += 1
        else:
            # What stood within the sentence does not go behind its final sign.
            is_inner = column + 1 < self._shares.shape[1] and self._units[-1:] in (["."], ["!"], ["?"], ["。"])
            start = end = self._best_gap(column, range(first, max(first, len(self._units) - is_inner) + 1))
        before, after = self._units[start - 1 : start], self._units[end : end + 1]
        self._units[start:end] = [name]
        self._spaces[start : end + 1] = [
            self._spaces[gap] or (" " if any(map(_needs_space, beside)) else "")
            for gap, beside in ((start, before), (end, after))
        ]
        self._shares = np.concatenate((self._shares[:start], np.zeros((1, self._shares.shape[1])), self._shares[end:]))
        self._pin(start, span)

    def _best_gap(self, source_gap: int, gaps: Sequence[int]) -> int:
        """The gap that has most of what stood before the source's gap before it, and the rest after it."""
        leaning = self._shares[:, :source_gap].sum(1) - self._shares[:, source_gap:].sum(1)
        totals = np.concatenate(([0], leaning.cumsum()))
        return max(gaps, key=lambda gap: totals[gap])

    def _nest(self, spans: Sequence[Span], first: int, last: int) -> None:
        """Place the spans from gap `first` to `last`. Pairs of tags never overlap, and singles keep their order."""
        elements, singles, place = [], [], 0
        while place < len(spans):
            if spans[place] in self._pairs:
                end = spans.index(self._pairs[spans[place]], place)
                elements.append(spans[place : end + 1])
                place = end
            else:
                singles.append(spans[place])
            place += 1
        is_free, ranges = np.ones(len(self._units), bool), []
        for element in elements:
            start, end = self._best_range(element, first, last, is_free)
            is_free[start:end] = False
            ranges.append((start, end, element))
        between = [gap for gap in range(first, last + 1) if not any(start < gap < end for start, end, _ in ranges)]
        items = [(start, end, group[0].start, group) for start, end, group in ranges if start < end]
        gap = first
        points = [*([single] for single in singles), *(group for start, end, group in ranges if start == end)]
        for group in sorted(points, key=lambda group: group[0].start):
            gap = self._best_gap(self._gap_of[group[0]], [place for place in between if place >= gap])
            items.append((gap, gap, group[0].start, group))
        for start, end, _, group in sorted(items, key=lambda item: item[:3]):
            self._inserted[start].append(group[0])
            if len(group) > 1:
                self._nest(group[1:-1], start, end)
                self._inserted[end].append(group[-1])

    def _best_range(
        self, element: Sequence[Span], first: int, last: int, is_free: NDArray[np.bool_]
    ) -> tuple[int, int]:
        """The free units in a row that owe most to the words within the tags, and least to the others."""
        opening, closing = self._gap_of[element[0]], self._gap_of[element[-1]]
        gains = 2 * self._shares[:, opening:closing].sum(1) - self._shares.sum(1) - _COST_OF_A_UNIT
        totals = np.concatenate(([0], gains.cumsum()))
        # A link's label must not part two brackets, so there is a best start within each that is open.
        best, starts = (-np.inf, first, first), [first]
        for row in range(first, last) if opening < closing else ():
            sign = self._units[row] if element[0].name == _LINK else ""
            if not is_free[row] or (sign == "]" and len(starts) == 1):
                starts = [row + 1]
                continue
            if totals[row] <= totals[starts[-1]]:
                starts[-1] = row
            if sign == "[":
                starts.append(row + 1)
                continue
            if sign == "]":
                starts.pop()
            gain = totals[row + 1] - totals[starts[-1]]
            best = max(best, (gain, starts[-1], row + 1), key=lambda candidate: candidate[0])
        return best[1], best[2]
