"""Splitting a paragraph into sentences, masking their spans, and joining their translations."""

import bisect
import html
import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import regex

from sockeye_like.core.extras import import_extra
from sockeye_like.core.languages import CHINESE_OR_JAPANESE, plain_code
from sockeye_like.tokenizers.markup import Span, SpanKind, partners, placeholder

_INNER_END = regex.compile(r"[^\p{Sentence_Terminal}…]*+.\P{L}*+\p{L}")
#: A short word before a period may be an abbreviation.
_LIKELY_END = regex.compile(r"""(\p{Ll}{3}\.|[!?])["'”’»“)]*\s+["'„“«¿¡(]*[\p{Lu}\p{Lo}]|[。！？।؟]\s*\p{L}""")
#: Thai has no spaces between words, but it has them between sentences.
_NO_SPACE_AFTER = regex.compile(f"([{CHINESE_OR_JAPANESE}。！？」』）；：，、][…”’]*)$")
#: sentencex gets so many characters at once, since its time grows with the square of a text's length.
_WINDOW = 10_000
#: A span cannot hold a line end, so this other kind of white space stands for one that is to be kept.
KEPT_LINE_END = "\f"
_SPACES = regex.compile(r"\s+")
#: Without the semicolon, html.unescape would also read the "&not" of "R&notes".
_ENTITY = regex.compile(r"&#?\w{1,32};")
#: Placing spans takes memory by the square of a sentence's length, and time by that times their number.
_MOST_CHARACTERS, _MOST_SPANS = 3000, 100


@dataclass(frozen=True)
class Sentence:
    #: The text as it was written, with its spans. Without any, HTML's entities are already decoded.
    original: str
    #: The text with a placeholder for each word-like span, and without the others
    masked: str
    spans: Sequence[Span] = ()
    #: Where each span is in `masked`
    places: Sequence[int] = ()
    #: Where it begins in its line, from whose start the spans' places count
    offset: int = 0


@dataclass(frozen=True)
class SegmentedLine:
    sentences: Sequence[Sentence]
    #: Before each sentence, and after the last: white space, and tags and signs that enclose no part of a sentence
    glue: Sequence[str]

    def join(self, translations: Sequence[str]) -> str:
        parts = [self.glue[0]]
        for number, (text, glue) in enumerate(zip(translations, self.glue[1:], strict=True), 1):
            if number < len(translations) and not glue.strip():
                glue = space_after(text) if text else ""
            parts += [text, glue]
        return "".join(parts).strip()


def can_split_sentences() -> bool:
    return importlib.util.find_spec("sentencex") is not None


def may_be_paragraph(line: str) -> bool:
    """A quick guess that needs no library."""
    return bool(_LIKELY_END.search(line))


def sentence_starts(text: str, language: str | None) -> list[int]:
    """Where each sentence but the first begins."""
    starts, first = list[int](), 0
    while first < len(text):
        end = first + _WINDOW
        in_window = [first + start for start in _starts_in(text[first:end], language)]
        starts += in_window
        # The next window begins with the sentence that this one has cut.
        first = in_window[-1] if end < len(text) and in_window and in_window[-1] > first + _WINDOW // 2 else end
    return starts


def space_after(translation: str) -> str:
    return "" if _NO_SPACE_AFTER.search(translation[-8:]) else " "


def segmented(line: str, spans: Sequence[Span], splits: bool, language: str | None) -> SegmentedLine:
    if any(span.name for span in spans):
        # In HTML an entity may be a part of a word, which the model must see whole.
        spans = [span for span in spans if not _is_spelling(span.text)]
    # The line keeps its length: word-like spans look like names, and the others like spaces.
    blanks = ["X".ljust(len(span.text), "x") if span.kind is SpanKind.WORD else " " * len(span.text) for span in spans]
    bare = _replaced(line, spans, blanks)
    blocks = [place for span in spans if span.kind is SpanKind.BLOCK for place in (span.start, span.end)]
    cuts = [0]
    for start, end in itertools.pairwise([0, *blocks, len(line)]):
        cuts += [start + offset for offset in (sentence_starts(bare[start:end], language) if splits else ())] + [end]
    if len(cuts) == 2 and not spans:
        return SegmentedLine([Sentence(line, line)], ["", ""])

    starts, pairs = [span.start for span in spans], partners(spans)
    has_tags = any(span.name for span in spans)

    def within(start: int, end: int) -> Sequence[Span]:
        return spans[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, end)]

    sentences, glue, done = [], [], 0
    for start, end in itertools.pairwise(_closer(cuts, bare, spans, starts) if spans else cuts):
        text = bare[start:end]
        start, end = end - len(text.lstrip()), start + len(text.rstrip())
        if start >= end or not any(map(str.isalpha, _replaced(line[start:end], within(start, end), [], start))):
            continue
        # A tag at the edge moves with its words, unless it encloses the whole sentence or more.
        block = bisect.bisect_right(blocks, start)
        ends = [pairs[span] for span in within(start, end) if span in pairs]
        ends = [tag for tag in ends if bisect.bisect_right(blocks, tag.start) == block]
        start = min([start, *(tag.start for tag in ends if tag.start >= done and not bare[tag.start : start].strip())])
        end = max([end, *(tag.end for tag in ends if not bare[end : tag.end].strip())])
        glue.append(_copied(line[done:start], within(done, start), done))
        sentences.append(masked(line[start:end], within(start, end), start, has_tags))
        done = end
    glue.append(_copied(line[done:], within(done, len(line)), done))
    return SegmentedLine(sentences, glue)


def fits_a_sentence(text: str, spans: Sequence[Span]) -> bool:
    return not spans or (len(text) <= _MOST_CHARACTERS and len(spans) <= _MOST_SPANS)


def masked(text: str, spans: Sequence[Span], offset: int = 0, is_html: bool = False) -> Sentence:
    """`text` begins at `offset` of the line that the spans were found in."""
    result, places, done, words = "", [], 0, 0
    paired = partners(spans)

    def plain(part: str) -> str:
        return _SPACES.sub(" ", _ENTITY.sub(lambda match: html.unescape(match[0]), part) if is_html else part)

    for span in spans:
        before, done = plain(text[done : span.start - offset]), span.end - offset
        result += before.lstrip() if result[-1:] in ("", " ") else before
        # Only a pair of tags may lie within a word.
        needs_space = text[done : done + 1].isalnum() and result[-1:].isalnum() and span not in paired
        result += " " if needs_space or (span.kind is SpanKind.WORD and result[-1:].isalnum()) else ""
        places.append(len(result))
        if span.kind is SpanKind.WORD:
            result += placeholder(words) + (" " if text[done : done + 1].isalnum() else "")
            words += 1
    rest = plain(text[done:])
    # Taking out a sign leaves the space before it, as in "I like it 😀."
    if spans and spans[-1].kind is not SpanKind.WORD and rest[:1] in (".", ",", "!", "?"):
        result = result.rstrip()
        places = [min(place, len(result)) for place in places]
    result += rest.lstrip() if result[-1:] in ("", " ") else rest
    result = result.rstrip()
    return Sentence(text if spans else result, result, spans, places, offset)


def _starts_in(text: str, language: str | None) -> list[int]:
    if not _INNER_END.match(text):
        return []
    sentencex = import_extra("sentencex", "data", "Splitting sentences")
    # sentencex panics at a space of several bytes before a period, such as a no-break space.
    text = regex.sub(r"[^\S\x00-\x7f]", " ", text)
    starts, done = [], 0
    for sentence in filter(None, map(str.strip, sentencex.segment(plain_code(language or "en"), text))):
        if (start := text.find(sentence, done)) >= 0:
            # Signs alone are no sentence.
            if done and any(map(str.isalpha, sentence)):
                starts.append(start)
            done = start + len(sentence)
    return starts


def _closer(cuts: Sequence[int], bare: str, spans: Sequence[Span], starts: Sequence[int]) -> Iterator[int]:
    """Add cuts where a sentence would not fit: at a space if there is one, and never within a span."""
    last = 0
    for cut in cuts:
        while True:
            one_too_many = bisect.bisect_left(starts, last) + _MOST_SPANS
            if (end := min([last + _MOST_CHARACTERS, *starts[one_too_many : one_too_many + 1]])) >= cut:
                break
            last = bare.rfind(" ", max(last, end - 200), end) + 1 or end
            last = max([last, *(span.end for span in spans[: bisect.bisect_left(starts, last)][-1:])])
            yield min(last, cut)
        yield (last := cut)


def _is_spelling(text: str) -> bool:
    return text.startswith("&") and ((character := html.unescape(text)).isalpha() or character in ("'", "’"))


def _replaced(text: str, spans: Sequence[Span], others: Sequence[str], offset: int = 0) -> str:
    """Replace each span with one of `others`. Spans beyond those are left out."""
    parts, done = [], 0
    for span, other in itertools.zip_longest(spans, others, fillvalue=""):
        assert isinstance(span, Span)
        parts += [text[done : span.start - offset], str(other)]
        done = span.end - offset
    return "".join([*parts, text[done:]])


def _copied(text: str, spans: Sequence[Span], offset: int) -> str:
    """White space outside of spans is collapsed, as it is in the sentences, unless it has a kept line end."""
    ends = [0, *(place - offset for span in spans for place in (span.start, span.end)), len(text)]
    parts = (text[start:end] for start, end in itertools.pairwise(ends))
    return "".join(
        part if number % 2 or KEPT_LINE_END in part else _SPACES.sub(" ", part) for number, part in enumerate(parts)
    )
