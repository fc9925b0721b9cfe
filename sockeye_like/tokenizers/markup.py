"""The grammar of what is no prose in a line: HTML, Markdown, reST, ICU messages, placeholders, addresses and codes.

Whatever a rule repeats has a bound, or ends where the next try would begin. So time grows only with a line's length.
"""

import contextlib
import enum
import html
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from html.parser import HTMLParser

import regex

from sockeye_like.core.languages import FLAG, IN_WORD, UNSPACED


class SpanKind(enum.Enum):
    #: It takes a word's place in the sentence, as a placeholder or a URL does.
    WORD = enum.auto()
    #: It stands between words, as an emoji or ``<img>`` does.
    SIGN = enum.auto()
    OPENING = enum.auto()
    CLOSING = enum.auto()
    #: No sentence runs across it, as with ``<p>`` or a line break.
    BLOCK = enum.auto()


@dataclass(frozen=True)
class Span:
    text: str
    kind: SpanKind
    start: int
    #: What an opening and its closing have in common, such as a tag's name in lower case
    name: str = ""
    #: Whether a program fills it by its place among its like, so that those must keep their order
    is_positional: bool = False
    #: The start and the end of each branch of an ICU message, in the line
    branches: tuple[tuple[int, int], ...] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def _braces(excluded: str, depth: int = 6) -> str:
    inner = f"|{_braces(excluded, depth - 1)}" if depth > 1 else ""
    return rf"\{{(?:[^{{}}{excluded}]{{1,2000}}+{inner}){{0,100}}+\}}"


_PRINTF = r"[-+#0]{0,3}(?:\d{1,3}|\*)?(?:\.\d{1,3})?(?:hh?|ll?|z)?[sdifuxXeEgGcorp@]"
_URL_CHARACTER = r"[^\s<>\"`“”«»()\p{Han}\p{Hiragana}\p{Katakana}\p{So}\u3000-\u303f\uff00-\uff65]"
_URL_PART = rf"(?:{_URL_CHARACTER}|\({_URL_CHARACTER}{{0,200}}\))"
#: A picture within a page, of any size
_EMBEDDED = r"data:[\w/+.\-]{1,60};base64,[\w+/=]*+"
_LINK_TARGET = rf"\((?:{_EMBEDDED}|[^()\n]|\([^()\n]{{0,200}}+\)){{1,2000}}+\)"
_NO_END = r"(?<![.,;:!?'’\]*])"
_ROLE = r"(?::[a-z][\w+\-]{0,30}){1,2}:"
_CODE = r"(?<!`)(?P<ticks>`{1,8})(?!`)[^\n]{1,1000}?(?<!`)(?P=ticks)(?!`)"
_FENCE = r"[ \t]*+(?P<fence>`{3,}+|~~~(?!~))[^`\n]*+"
_ICU = r"\{\s*\w{1,60}\s*,\s*(?:plural|select|selectordinal)\s*,"
_NEW_WORD = r"(?<![a-zA-Z0-9_])"
#: In a script without spaces, a word may begin after any character.
_NOT_IN_A_WORD = rf"(?<![^\W{UNSPACED}])"

#: Each rule is a kind and a pattern. At one place the first that fits wins. These hold outside HTML only.
_OF_PLAIN_TEXT = (
    ("BLOCK", rf"^{_FENCE}(?:$(?s:.*?)(?:^[ \t]*(?P=fence)`*[ \t\r]*$|\Z))"),
    ("BLOCK", r"[\n\t]|::(?=[ \r]*+$)"),
    # Bullets, headings, quotations, check boxes, directives and the targets of links
    ("BLOCK", r"^[ \t]*+(?:(?:[-*+•>]|#{1,6}|\[[ xX]\])[ \t]+|>(?=>)){1,12}"),
    ("BLOCK", r"^[ \t]*+(?:\.\. [\w:\-| ]{1,60}::?(?!\S)|\[[^\[\]\n]{1,60}\]:(?= ))"),
    # The cells of a table
    ("BLOCK", r"\|(?<=^ *\|(?:.{0,2000}\|)?)(?=.{0,2000}+$(?<=\|[ \r]*))"),
    ("WORD", rf"{_NEW_WORD}(?:__[a-z][a-z0-9_]{{0,60}}__|\|[\w\-]{{1,40}}\|)(?!\w)"),
    # A formula of TeX, but not two prices or two variables of a shell
    (
        "WORD",
        r"(?<![\w$\\])(?P<dollars>\$\$?)(?![\s{(])(?=[a-zA-Z]\$|[^$\n]{0,200}[\\^_=])[^$\n]{1,500}+(?<!\s)(?P=dollars)(?![\w{(])",
    ),
    ("SIGN", r"\[\^[\w\-]{1,40}\]|\[[\w#*\-]{1,40}\]_(?!\w)"),
    # A pair has a label to translate between its opening and its closing.
    (
        "PAIR",
        rf"(?P<opening>{_NOT_IN_A_WORD}!?\[)"
        r"(?P<label>(?:[^\[\]\n]|\[[^\[\]\n]{0,200}+\]){1,500}+)"
        rf"\](?:{_LINK_TARGET}|\[[^\[\]\n]{{0,60}}+\](?!\())",
    ),
    ("PAIR", r"(?P<opening>:(?:ref|term|doc):`)(?P<label>[^`<\n]{1,500}?) <[^`\n]{1,2000}+`"),
    ("PAIR", r"(?P<opening>(?<![\w`:])`)(?P<label>[^`<\n]{1,500}?) <[^`\n]{1,2000}+`__?"),
    ("PAIR", r"(?P<opening>:(?:dfn|emphasis|strong):`)(?P<label>[^`\n]{1,500}+)`"),
    (
        "PAIR",
        rf"{_NOT_IN_A_WORD}(?<![*~\\])(?P<opening>\*{{1,3}}+|_{{1,3}}+|~~)(?![\s*_~])"
        rf"(?P<label>(?:(?>{_CODE})|\\.|(?<=[a-zA-Z0-9])_(?=[a-zA-Z0-9])|(?!(?<![*_])(?P=opening)(?![*_])).){{1,1000}}+)"
        r"(?<!\s)(?P=opening)(?![a-zA-Z0-9])",
    ),
)
_OF_ANY_TEXT = (
    ("SIGN", rf"{FLAG}|(?=\p{{Emoji_Presentation}}|\p{{Emoji}}\ufe0f|[0-9#*]\u20e3|[©®™])\X|\\[nrt]"),
    # A picture without a label, and an emoji by its name
    ("SIGN", rf"!\[\]{_LINK_TARGET}|(?<![a-zA-Z0-9:]):[a-z][a-z0-9_+\-]{{1,40}}:(?![a-zA-Z0-9`:])"),
    ("ENTITY", r"&(?:[a-zA-Z][a-zA-Z0-9]{1,30}|#\d{1,7}|#[xX][0-9a-fA-F]{1,6});"),
    ("WORD", rf"(?:{_ROLE}|(?<![a-zA-Z])){_CODE}(?:__?(?!\w))?|\\[\\`*_\[\]|<># ]"),
    ("WORD", r"\{%[^\n]{0,200}?%\}|\[\[[^\[\]\n]{1,200}\]\]|<%[^\n]{0,200}?%>"),
    ("ICU", rf"(?={_ICU}){_braces('')}"),
    ("POSITIONAL", rf"\{{(?:[:!][^{{}}\n]{{0,60}})?\}}|(?<!\d)(?!%[A-Z_]{{2,40}}%)%{_PRINTF}"),
    ("WORD", "[$%#]?" + _braces(r"\n")),
    ("WORD", rf"(?<!\d)%(?:[A-Z_]{{2,40}}%|(?:\d{{1,2}}\$|\(\w{{1,60}}\)){_PRINTF}|\d{{1,2}}(?!\d))|%%"),
    ("WORD", r"\$[A-Z_][A-Z0-9_]{1,60}|<(?:[a-z+]{2,16}://|[\w.+\-]{1,64}@)[^\s<>]{1,2000}>"),
    ("WORD", f"<{_EMBEDDED}>|{_EMBEDDED}"),
    # Some libraries number their tags, which HTML does not allow.
    ("NUMBERED_TAG", r"<(?P<closes>/)?(?P<name>\d\w{0,40})(?P<is_empty> ?/)?>"),
    # What may be a tag goes to the tokenizer. "x<y and a>b" has none.
    (
        "HTML",
        r"""(?!(?<=\w)<\w{1,40} [\w ]{1,200}>)<(?=(?P<tag>!--(?:[^<]|<(?!!--))*?-->|[a-zA-Z/!?]"""
        r"""(?:[^<>"']|"[^"]*+"|'[^']*+'){0,2000}+>))""",
    ),
    *(
        ("WORD", f"{_NEW_WORD}(?:{pattern})")
        for pattern in (
            rf"(?:[a-zA-Z][a-zA-Z+]{{1,15}}://|www\.|mailto:){_URL_PART}{{1,2000}}{_NO_END}",
            r"(?a:\w[\w.+\-]{0,63})@[\w\-]{1,63}(?:\.[a-zA-Z0-9\-]{1,63}){1,8}",
            rf"(?:[a-z0-9\-]{{1,63}}\.){{1,5}}(?:com|org|net|edu|gov|io|de|fr|uk|eu)\b(?:/{_URL_PART}{{0,2000}}{_NO_END})?",
            rf"(?a:(?:(?<![</:.])[~.]?/[\w.\-]{{1,100}}/|[A-Z]:\\)[\w./\\\-]{{1,500}}){_NO_END}",
            rf"[@#][a-zA-Z](?:_|{IN_WORD}){{1,60}}",
            r"v?\d{1,4}(?:\.\d{1,4}){2,5}(?![.,]?\d)",
            r"[a-zA-Z0-9]{1,60}(?:_[a-zA-Z0-9]{1,60}){1,12}(?:\.[a-z]{1,5}\b)?",
            r"(?a:[\w\-]{1,60})\.(?:txt|pdf|docx?|csv|json|png|jpg|exe)\b",
            r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|0x[0-9a-fA-F]{1,64}",
            r"(?:[a-z]{0,20}\d{1,20}[a-z]{1,20}\d)[a-zA-Z0-9]{0,64}",
            # Codes such as A4, XK-47B and 4U9525, but not 2ND or 20-YEAR-OLD
            r"(?:[A-Z]{1,12}(?:-[A-Z]{1,12}){0,3}-?|\d{1,12}[A-Z]{1,12})\d[A-Z0-9]{0,40}(?:-[A-Z0-9]{1,40}){0,8}(?![a-z])",
            # Smaller numbers may become words, and those with separators are written differently in each language.
            r"(?<!\d[.,:]|\d[\xa0\u202f])\d{3,64}+(?![.,:\xa0\u202f]\d|[a-zA-Z])",
        )
    ),
)
_PLAIN_TEXT, _HTML = (
    regex.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in rules), regex.MULTILINE)
    for rules in ((*_OF_PLAIN_TEXT, *_OF_ANY_TEXT), _OF_ANY_TEXT)
)
#: Most lines have none of these, and looking for them is many times as fast.
_MAY_HAVE_SPANS = regex.compile(
    r"[<>`{\[%$&@#/\\_*~|\n\t\d\u2190-\u2bff\u3297\u3299\ufe0f\U0001f000-\U0001faff©®™]|\.[a-z.]|:[:\w]|^ *[-+•]"
)
_BRANCH, _FENCE_LINE = regex.compile(_braces("")), regex.compile(rf"{_FENCE}\n?\Z")

_BLOCKS = set(
    "address article aside blockquote body br button caption dd details dialog div dl dt fieldset figcaption figure "
    "footer form h1 h2 h3 h4 h5 h6 head header hr html legend li main nav ol option p pre script section select style "
    "summary table tbody td textarea tfoot th thead title tr ul".split()
)
_EMPTY = {"area", "base", "col", "embed", "img", "input", "link", "meta", "source", "track"}
_NO_PROSE = {"code", "kbd", "math", "pre", "samp", "script", "style", "svg", "textarea", "var"}
#: Such an element is read to its end. Any other, or one that holds its like, is read only so far past its tag.
_WHOLE_ELEMENT = regex.compile(rf"(?i)<({'|'.join(sorted(_NO_PROSE))})\b(?:[^<]++|<(?!/?\1\b))*+</")
_LONGEST_ELEMENT, _MOST_DEPTH = 25_000, 20
_QUOTES = {'"': "quot", "“": "ldquo", "”": "ldquo", "«": "laquo", "»": "laquo"}


def parse(line: str, is_html: bool = False, offset: int = 0) -> Iterator[Span]:
    """The spans in their order. In HTML, line breaks are spaces, and asterisks and brackets are text."""
    place, open_quotes = 0, set[str]()
    rules = _HTML if is_html else _PLAIN_TEXT
    while (place or _MAY_HAVE_SPANS.search(line)) and (match := rules.search(line, place)):
        (start, place), text = match.span(), match[0]
        # Its `lastgroup` may name a group within the rule.
        rule = next(name for name, found in match.groupdict().items() if found and name.isupper())
        if rule == "PAIR":
            first, last = match.span("label")
            name = match["opening"].lstrip("!")
            yield Span(match["opening"], SpanKind.OPENING, offset + start, name)
            yield from (
                span for span in parse(match["label"], is_html, offset + first) if span.kind is not SpanKind.BLOCK
            )
            yield Span(line[last:place], SpanKind.CLOSING, offset + last, name)
        elif rule == "HTML":
            end = whole.end() if (whole := _WHOLE_ELEMENT.match(line, start)) else match.end("tag")
            text, kind, name = _Tokenizer(line[start : end + _LONGEST_ELEMENT]).first_span()
            place = start + max(1, len(text))
            yield from [Span(text, kind, offset + start, name)] if text else ()
        elif rule == "NUMBERED_TAG":
            kind = SpanKind.CLOSING if match["closes"] else SpanKind.SIGN if match["is_empty"] else SpanKind.OPENING
            yield Span(text, kind, offset + start, match["name"])
        elif rule == "ENTITY":
            yield from _entity(text, offset + start, open_quotes)
        elif rule == "ICU":
            found = _BRANCH.finditer(line, start + 1, place - 1)
            branches = tuple((offset + branch.start() + 1, offset + branch.end() - 1) for branch in found)
            yield Span(text, SpanKind.WORD, offset + start, branches=branches)
        else:
            is_positional = rule == "POSITIONAL"
            yield Span(text, SpanKind.WORD if is_positional else SpanKind[rule], offset + start, "", is_positional)


def in_fences(lines: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it belongs to a fenced block of code in Markdown."""
    fence = ""
    for line in lines:
        match = _FENCE_LINE.match(line)
        yield line, bool(fence or match)
        if match and not fence:
            fence = match["fence"]
        elif match and match["fence"].startswith(fence) and line.strip() == match["fence"]:
            fence = ""


def is_spelling(character: str) -> bool:
    """Whether an entity for it is a part of a word, which the model must see whole."""
    return character.isalpha() or character in ("'", "’", "\xad")


def _entity(text: str, start: int, open_quotes: set[str]) -> Iterator[Span]:
    character = html.unescape(text)
    if name := _QUOTES.get(character):
        open_quotes ^= {name}
        yield Span(text, SpanKind.OPENING if name in open_quotes else SpanKind.CLOSING, start, name)
    elif not is_spelling(character):
        is_sign = character.isspace() or character in "–—…©®™·•"
        yield Span(text, SpanKind.SIGN if is_sign else SpanKind.WORD, start)


class _Tokenizer(HTMLParser):
    """Reads the tag that a text begins with. An element that is not to be translated is read to its end."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text, self._end, self._kind, self._name = text, 0, SpanKind.SIGN, ""
        #: Within such an element, how many of its name are open
        self._depth = 0

    def first_span(self) -> tuple[str, SpanKind, str]:
        """Its text is empty if there is no tag."""
        # The parser counts places by line, and asserts that a declaration is well-formed.
        with contextlib.suppress(StopIteration, AssertionError):
            self.feed(self._text.replace("\n", " "))
        return self._text[: self._end], self._kind, self._name

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._depth:
            self._depth += tag == self._name
            return self._stop() if self._depth > _MOST_DEPTH else None
        self._end, self._name, values = len(self.get_starttag_text() or ""), tag, dict(attrs)
        self._kind = SpanKind.BLOCK if tag in _BLOCKS else SpanKind.SIGN if tag in _EMPTY else SpanKind.OPENING
        classes = (values.get("class") or "").split()
        is_barred = (values.get("translate") or "").lower() == "no" or "notranslate" in classes
        if tag in _EMPTY or not (is_barred or tag in _NO_PROSE):
            self._stop()
        if f"</{tag}" not in self._text.lower():
            # The element goes on in the next line, or a sentence names the tag.
            self._stop(len(self._text) if is_barred else None)
        self._depth = 1

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if not self._depth:
            self._name, self._kind = tag, SpanKind.BLOCK if tag in _BLOCKS else SpanKind.SIGN
            self._stop(len(self.get_starttag_text() or ""))

    def handle_endtag(self, tag: str) -> None:
        is_block, end = tag in _BLOCKS, self._text.index(">", self.getpos()[1]) + 1
        if not self._depth:
            self._name, self._kind = tag, SpanKind.BLOCK if is_block else SpanKind.CLOSING
            self._stop(end)
        self._depth -= tag == self._name
        if not self._depth:
            self._kind = SpanKind.BLOCK if is_block else SpanKind.WORD
            self._stop(end)

    def handle_comment(self, data: str) -> None:
        if not self._depth:
            self._stop(self._text.index(">", self._text.replace("\n", " ").index(data) + len(data)) + 1)

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]

    def handle_data(self, data: str) -> None:
        if not self._depth:
            self._stop()

    def _stop(self, end: int | None = None) -> None:
        self._end = self._end if end is None else end
        raise StopIteration
