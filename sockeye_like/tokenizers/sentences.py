"""Splitting a paragraph into sentences, masking their spans, and joining their translations."""

import bisect
import html
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import regex
import sentencex

from sockeye_like.core.languages import CHINESE_OR_JAPANESE, plain_code
from sockeye_like.tokenizers.markup import Span, SpanKind, is_spelling, parse
from sockeye_like.tokenizers.spans import blanked, partners, placeholder

_INNER_END = regex.compile(r"[^\p{Sentence_Terminal}…]*+.\P{L}*+\p{L}")
#: A short word before a period may be an abbreviation.
_LIKELY_END = regex.compile(r"""(\p{Ll}{3}\.|[!?])["'”’»“)]*\s+["'„“«¿¡(]*[\p{Lu}\p{Lo}]|[。！？।؟]\s*\p{L}""")
#: sentencex leaves quotations and brackets whole. A short one is a title, or an exclamation.
_QUOTED = regex.compile(r"""(?<=["“”„«»‘(\[「『]|(?<!\w)')(?:[^"“”„«»‘’'()\[\]「」『』]|(?<=\w)['’](?=\w)){50,}+""")
_CLOSING_QUOTES = dict(zip('"“„«»「', '"”“»«」', strict=True))
_QUOTE, _OPENING_QUOTE = regex.compile('["“”„«»「」]'), regex.compile(r'(["“„«»「])(\s?)')
_FINAL_QUOTE = regex.compile(r'\s?["“”«»」](?P<stop>[.!?。]?)$')
_ITEM_NUMBER = regex.compile(r"\(?(?:\d{1,3}(?:\.\d{1,3}){0,4}|[a-zA-Z]|[ivxIVX]{2,4})[.)]")
_CLAUSE_ENDS = [
    regex.compile(pattern)
    for pattern in (r"(?<=\p{Ll}{3})[.!?][\"'”’»)]*\s|[;:]\s|[；：]|\s[-–—]\s", r",\s|[，、،]|\s(?=\()")
]
_LEAST_CLAUSE = 10
#: Thai has no spaces between words, but it has them between sentences.
_NO_SPACE_AFTER = regex.compile(f"([{CHINESE_OR_JAPANESE}。！？」』）；：，、][…”’]*)$")
#: sentencex gets so many characters at once, since its time grows with the square of a text's length.
_WINDOW = 10_000
_SPACES = regex.compile(r"\s+")
#: Without the semicolon, html.unescape would also read the "&not" of "R&notes".
_ENTITY = regex.compile(r"&#?\w{1,32};")
_LINKS = ("a", "label", "[")
#: Placing spans takes memory by the square of a sentence's length, and time by that times their number.
_MOST_CHARACTERS, _MOST_SPANS = 3000, 100


@dataclass(frozen=True)
class Sentence:
    #: The text as it was written, except that entities for letters are decoded
    original: str
    #: The text with a placeholder for each word-like span, and without the others
    masked: str
    #: Their places count from the start of `original`.
    spans: Sequence[Span] = ()
    #: Where each span is in `masked`
    places: Sequence[int] = ()


@dataclass(frozen=True)
class SegmentedLine:
    sentences: Sequence[Sentence]
    #: Before each sentence, and after the last: white space, and tags and signs that enclose no part of a sentence
    glue: Sequence[str]

    @classmethod
    def of(cls, sentence: Sentence) -> "SegmentedLine":
        return cls([sentence], ["", ""])

    def join(self, translations: Sequence[str]) -> str:
        parts, translations = [self.glue[0]], self._with_quotations_closed(translations)
        for number, (text, glue) in enumerate(zip(translations, self.glue[1:], strict=True), 1):
            if number < len(translations) and (sign := self.sentences[number - 1].masked[-1:]) in (",", ";"):
                # A model takes a clause for a whole sentence.
                text = text[:-1] + sign if text.endswith(".") else text
            if glue.lstrip().startswith("::") and not self.sentences[number - 1].masked.endswith("."):
                # In reST that is the sentence's colon.
                text = text.removesuffix(".")
            if number < len(translations) and glue in ("", " "):
                glue = space_after(text) if text else ""
            parts += [text, glue]
        return "".join(parts)

    def _with_quotations_closed(self, translations: Sequence[str]) -> list[str]:
        """A model that sees one sentence of a quotation closes it too soon, or drops the mark that does."""
        texts, closing = list(translations), ""
        for place, sentence in enumerate(self.sentences if len(texts) > 1 else ()):
            if len(_QUOTE.findall(sentence.masked)) % 2 == 0:
                continue
            # The marks around a tag's attribute are no quotation.
            text, prose = texts[place], blanked(texts[place], parse(texts[place]))
            final = _FINAL_QUOTE.search(prose)
            bare, inner = (text[: final.start()] + final["stop"], prose[: final.start()]) if final else (text, prose)
            if not _FINAL_QUOTE.search(sentence.masked):
                if len(_QUOTE.findall(prose)) % 2 == 0:
                    texts[place], prose = bare, inner
                marks = list(_OPENING_QUOTE.finditer(prose))
                closing = marks[-1][2] + _CLOSING_QUOTES[marks[-1][1]] if marks else ""
            elif closing:
                # A further pair of marks, which the model has made of the one, is left as it is.
                texts[place] = text if _QUOTE.search(inner) else bare + closing
                closing = ""
        return texts


def may_be_paragraph(line: str) -> bool:
    """A guess that is quick enough for a whole corpus."""
    return bool(_LIKELY_END.search(line))


def sentence_starts(text: str, language: str | None) -> list[int]:
    """Where each sentence but the first begins, within quotations too."""
    starts, first = list[int](), 0
    while first < len(text):
        end = first + _WINDOW
        in_window = {first + start for start in _starts_in(text[first:end], language)}
        for quoted in _QUOTED.finditer(text, first, end):
            in_window.update(quoted.start() + start for start in _starts_in(quoted[0], language))
        starts += sorted(in_window)
        # The next window begins with the sentence that this one has cut.
        first = starts[-1] if end < len(text) and in_window and starts[-1] > first + _WINDOW // 2 else end
    return starts


def clause_starts(text: str, language: str | None) -> list[int]:
    """Where to cut a sentence that has failed as a whole: at its inner sentences, or else once near its middle."""
    if starts := sentence_starts(text, language):
        return starts
    for pattern in _CLAUSE_ENDS:
        if places := [match.end() for match in pattern.finditer(text, _LEAST_CLAUSE, len(text) - _LEAST_CLAUSE)]:
            return [min(places, key=lambda place: abs(2 * place - len(text)))]
    return []


def space_after(translation: str) -> str:
    return "" if _NO_SPACE_AFTER.search(translation[-8:]) else " "


def segmented(
    line: str, spans: Sequence[Span], splits: bool, language: str | None, further_cuts: Sequence[int] = ()
) -> SegmentedLine:
    # The line keeps its length: word-like spans look like names, and the others like spaces.
    prose, bare = blanked(line, spans), blanked(line, spans, lambda span: "X" if span.kind is SpanKind.WORD else " ")
    bare = regex.sub(r"(?<=X)X", "x", bare) if spans else bare
    starts, pairs = [span.start for span in spans], partners(spans)
    walls = [place for span in spans if span.kind is SpanKind.BLOCK for place in (span.start, span.end)]
    walls = sorted([*walls, *_between_labels(prose, spans, pairs, walls)])
    cuts = [0, *further_cuts]
    for start, end in itertools.pairwise([0, *walls, len(line)]):
        cuts += [start + offset for offset in (sentence_starts(bare[start:end], language) if splits else ())] + [end]
    cuts.sort()

    def within(start: int, end: int) -> Sequence[Span]:
        return spans[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, end)]

    sentences, glue, done = [], [], 0
    for start, end in itertools.pairwise(_closer(cuts, bare, spans, starts) if spans else cuts):
        text = bare[start:end]
        start, end = end - len(text.lstrip()), start + len(text.rstrip())
        # A number alone may be what a model is to spell out.
        if not any(map(str.isalpha if spans else str.isalnum, prose[start:end])):
            continue
        # A tag at the edge moves with its words, unless it encloses the whole sentence or more.
        block = bisect.bisect_right(walls, start)
        ends = [pairs[span] for span in within(start, end) if span in pairs]
        ends = [tag for tag in ends if bisect.bisect_right(walls, tag.start) == block]
        start = min([start, *(tag.start for tag in ends if tag.start >= done and not bare[tag.start : start].strip())])
        end = max([end, *(tag.end for tag in ends if not bare[end : tag.end].strip())])
        glue.append(line[done:start])
        sentences.append(masked(line[start:end], within(start, end), start))
        done = end
    return SegmentedLine(sentences, [*glue, line[done:]])


def fits_a_sentence(text: str, spans: Sequence[Span]) -> bool:
    return not spans or (len(text) <= _MOST_CHARACTERS and len(spans) <= _MOST_SPANS)


def masked(text: str, spans: Sequence[Span], offset: int = 0) -> Sentence:
    """`text` begins at `offset` of the line that the spans were found in."""
    original, result, moved, places, done = "", "", list[Span](), list[int](), 0

    def add(part: str) -> None:
        nonlocal original, result
        part = _ENTITY.sub(_decoded, part)
        original, part = original + part, _SPACES.sub(" ", part)
        result += part.lstrip() if result[-1:] in ("", " ") else part

    for span in spans:
        add(text[done : span.start - offset])
        done, is_word = span.end - offset, span.kind is SpanKind.WORD
        # A tag may lie within a word. Anything else parts two words, also across the tags beside it.
        parts_words = is_word or span.kind is SpanKind.SIGN
        result += " " if parts_words and result[-1:].isalnum() and (is_word or text[done : done + 1].isalnum()) else ""
        places.append(len(result))
        moved.append(Span(span.text, span.kind, len(original), span.name, span.is_positional, span.branches))
        original += span.text
        if is_word:
            result += placeholder(sum(earlier.kind is SpanKind.WORD for earlier in moved) - 1) + "\0"
    rest = text[done:]
    # Taking out a sign leaves the space before it, as in "I like it 😀."
    if spans and spans[-1].kind is not SpanKind.WORD and rest[:1] in (".", ",", "!", "?"):
        result = result.rstrip()
        places = [min(place, len(result)) for place in places]
    add(rest)
    # A placeholder ends with a space only where a word follows.
    for place in reversed([match.start() for match in regex.finditer("\0", result)] if spans else []):
        if not result[place + 1 : place + 2].isalnum():
            result, places = result[:place] + result[place + 1 :], [at - (at > place) for at in places]
    result = (result.replace("\0", " ") if spans else result).rstrip()
    return Sentence(original, result, moved, [min(place, len(result)) for place in places])


def _decoded(entity: "regex.Match[str]") -> str:
    return character.replace("\xad", "") if is_spelling(character := html.unescape(entity[0])) else entity[0]


def _starts_in(text: str, language: str | None) -> list[int]:
    if not _INNER_END.match(text):
        return []
    # sentencex panics at a space of several bytes before a period, such as a no-break space.
    text = regex.sub(r"[^\S ]", " ", text)
    starts, done, follows_number = [], 0, False
    for sentence in filter(None, map(str.strip, sentencex.segment(plain_code(language or "en"), text))):
        if (start := text.find(sentence, done)) >= 0:
            # Signs alone are no sentence, and an item's number belongs to what follows.
            is_number = bool(_ITEM_NUMBER.fullmatch(sentence))
            if done and not follows_number and (is_number or any(map(str.isalpha, sentence))):
                starts.append(start)
            done, follows_number = start + len(sentence), is_number
    return starts


def _between_labels(prose: str, spans: Sequence[Span], pairs: dict[Span, Span], walls: list[int]) -> Iterator[int]:
    """Where one label ends and the next begins: in a block of nothing but links, and where two touch."""
    for left, right in itertools.pairwise(spans):
        if (left.kind, right.kind, left.end) == (SpanKind.CLOSING, SpanKind.OPENING, right.start):
            before, after = prose[max(0, left.start - 500) : left.start], prose[right.end : right.end + 500]
            changes_case = before.rstrip("\0")[-1:].islower() and after.lstrip("\0")[:1].isupper()
            # Otherwise they are two runs of one word, as word processors write them.
            if changes_case or left.name == right.name in _LINKS:
                yield right.start
    links = [span for span in spans if span.kind is SpanKind.OPENING and span.name in _LINKS and span in pairs]
    for block, group in itertools.groupby(links, lambda link: bisect.bisect_right(walls, link.start)):
        edges = [place for link in group for place in (link.start, pairs[link].end)]
        outside = [walls[block - 1] if block else 0, *edges, walls[block] if block < len(walls) else len(prose)]
        if not any(any(map(str.isalpha, prose[start:end])) for start, end in zip(*[iter(outside)] * 2, strict=True)):
            yield from edges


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
