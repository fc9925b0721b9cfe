"""The parts of a line that must come through translation as they are."""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import regex

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import FLAG, IN_WORD

_PRINTF = r"[-+#0]{0,3}(?:\d{1,3}|\*)?(?:\.\d{1,3})?(?:hh?|ll?|z)?[sdifuxXeEgGcorp@]"
_POSITIONAL = regex.compile(rf"%{_PRINTF}|\{{(?:[:!][^{{}}]*)?\}}")
_URL_CHARACTER = r"[^\s<>\"“”«»()\p{Han}\p{Hiragana}\p{Katakana}\p{So}\u3000-\u303f\uff00-\uff65]"
_URL_PART = rf"(?:{_URL_CHARACTER}|\({_URL_CHARACTER}{{0,200}}\))"
_NO_END = r"(?<![.,;:!?'’\]])"
_ATTRIBUTES = r"""(?:[^<>"'\n]|"[^"\n]{0,2000}+"|'[^'\n]{0,2000}+'){0,2000}+"""
#: Whatever is repeated has a bound, so that a line of a million brackets takes no longer than its length.
_ANYWHERE = (
    r"<(?P<whole>(?i:code|kbd|samp|var))\b[^<>\n]{0,500}>[^\n]{0,2000}?</(?P=whole)>",
    r"(?<![a-zA-Z])`[^`\n]{1,200}`",
    r"\{%[^\n]{0,200}?%\}|\[\[[^\[\]\n]{1,200}\]\]|<%[^\n]{0,200}?%>",
    r"[$%#]?\{(?:[^{}\n]|\{(?:[^{}\n]|\{[^{}\n]{0,200}+\}){0,200}+\}){0,300}+\}",
    rf"(?<!\d)%(?:[A-Z_]{{2,40}}%|(?:\d{{1,2}}\$|\(\w{{1,60}}\))?{_PRINTF}|\d{{1,2}}(?!\d))|%%",
    r"\$[A-Z_][A-Z0-9_]{1,60}",
    r"&(?:[a-zA-Z]{2,10}|#\d{1,7}|#[xX][0-9a-fA-F]{1,6});",
)
_AT_A_WORD = (
    rf"(?:[a-zA-Z][a-zA-Z+]{{1,15}}://|www\.|mailto:){_URL_PART}{{1,2000}}{_NO_END}",
    r"(?a:\w[\w.+\-]{0,63})@[\w\-]{1,63}(?:\.[a-zA-Z0-9\-]{1,63}){1,8}",
    rf"(?:[a-z0-9\-]{{1,63}}\.){{1,5}}(?:com|org|net|edu|gov|io|de|fr|uk|eu)\b(?:/{_URL_PART}{{0,2000}}{_NO_END})?",
    rf"(?a:(?:(?<![</:.])[~.]?/[\w.\-]{{1,100}}/|[A-Z]:\\)[\w./\\\-]{{1,500}}){_NO_END}",
    rf"[@#][a-zA-Z](?:_|{IN_WORD}){{1,60}}",
    r"v?\d{1,4}(?:\.\d{1,4}){2,5}(?![.,]?\d)",
    r"[a-zA-Z0-9]{1,60}(?:_[a-zA-Z0-9]{1,60}){1,12}(?:\.[a-z]{1,5}\b)?|(?a:[\w\-]{1,60})\.(?:txt|pdf|docx?|csv|json|png|jpg|exe)\b",
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|0x[0-9a-fA-F]{1,64}|(?:[a-z]{0,20}\d{1,20}[a-z]{1,20}\d)[a-zA-Z0-9]{0,64}",
    # Codes such as A4, XK-47B and 4U9525, but not 2ND or 20-YEAR-OLD
    r"(?:[A-Z]{1,12}(?:-[A-Z]{1,12}){0,3}-?|\d{1,12}[A-Z]{1,12})\d[A-Z0-9]{0,40}(?:-[A-Z0-9]{1,40}){0,8}(?![a-z])",
    # Smaller numbers may become words, and those with separators are written differently in each language.
    r"(?<!\d[.,:])\d{3,64}+(?![.,:]\d|[a-zA-Z])",
)
_EMOJI = r"(?=\p{Emoji_Presentation}|\p{Emoji}\ufe0f|[0-9#*]\u20e3|[©®™])\X"
_SPANS = regex.compile(
    rf"(?P<sign>{FLAG}|{_EMOJI}|\\[nt]|<!--[^\n]{{0,2000}}?-->|<[!?][a-zA-Z][^<>\n]{{0,500}}>)"
    rf"|(?P<script><(?P<element>(?i:script|style))\b[^\n]{{0,20000}}?</(?P=element)>)"
    rf"|{'|'.join(_ANYWHERE)}|(?<![a-zA-Z0-9_])(?:{'|'.join(_AT_A_WORD)})"
    # "x<y and a>b" has no tag.
    rf"|(?!(?<=\w)<\w{{1,40}} [\w ]{{1,200}}>)"
    rf"<(?P<closes>/)?(?P<name>[a-zA-Z0-9][\w:.\-]{{0,40}})(?:[\s/]{_ATTRIBUTES})?>"
)
#: Most lines have none of these, and looking for them is many times as fast.
_MAY_HAVE_SPANS = regex.compile(
    r"[<`{\[%$&@#/\\_\d\u2190-\u2bff\u3297\u3299\ufe0f\U0001f000-\U0001faff©®™]|\.[a-z]|mailto:"
)
_BLOCKS = set(
    "article aside blockquote body br button caption dd div dl dt figcaption footer h1 h2 h3 h4 h5 h6 head header hr "
    "html li main nav ol option p pre section table tbody td tfoot th thead title tr ul".split()
)
_EMPTY = {"img", "input", "link", "meta", "wbr"}
_PATTERN_SECONDS, _MOST_DEPTH = 5, 100
_compiled = functools.lru_cache(64)(regex.compile)


class SpanKind(enum.Enum):
    #: It takes a word's place in the sentence, as a placeholder or a URL does.
    WORD = enum.auto()
    #: It stands between words, as an emoji or ``<img>`` does.
    SIGN = enum.auto()
    OPENING = enum.auto()
    CLOSING = enum.auto()
    #: A tag that no sentence runs across, such as ``<p>``
    BLOCK = enum.auto()


@dataclass(frozen=True)
class Span:
    text: str
    kind: SpanKind
    start: int
    #: A tag's name, in lower case
    name: str = ""

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_positional(self) -> bool:
        """Whether a program fills it by its place among its like, so that those must keep their order."""
        return bool(_POSITIONAL.fullmatch(self.text))


def placeholder(number: int) -> str:
    """What a model sees in place of a sentence's word-like span with that number, from 0."""
    return f"X{number + 1}"


def find_spans(line: str, patterns: Sequence[str] = ()) -> list[Span]:
    """The spans in their order. Where the user's `patterns` overlap the usual ones, the two make one span."""
    every = [Span(match[0], SpanKind.WORD, match.start()) for pattern in patterns for match in _matches(pattern, line)]
    every += map(_span_of, _SPANS.finditer(line)) if _MAY_HAVE_SPANS.search(line) else ()
    spans: list[Span] = []
    for span in sorted(every, key=lambda span: (span.start, -len(span.text))):
        if not spans or span.start >= spans[-1].end:
            spans.append(span)
        elif span.end > spans[-1].end:
            spans[-1] = Span(line[spans[-1].start : span.end], SpanKind.WORD, spans[-1].start)
    return spans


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


def _span_of(match: "regex.Match[str]") -> Span:
    name, kind = (match["name"] or "").lower(), SpanKind.SIGN if match["sign"] else SpanKind.WORD
    if match["script"] or name in _BLOCKS:
        kind = SpanKind.BLOCK
    elif match["closes"]:
        kind = SpanKind.CLOSING
    elif name:
        kind = SpanKind.SIGN if name in _EMPTY or match[0].endswith("/>") else SpanKind.OPENING
    return Span(match[0], kind, match.start(), name)


def _matches(pattern: str, line: str) -> list["regex.Match[str]"]:
    try:
        matches = list(_compiled(pattern).finditer(line, timeout=_PATTERN_SECONDS))
    except TimeoutError as error:
        raise UserError(
            f"--protect-pattern {pattern} takes over {_PATTERN_SECONDS} s on a line. Simplify it."
        ) from error
    return [match for match in matches if match[0].strip() and "\n" not in match[0]]
