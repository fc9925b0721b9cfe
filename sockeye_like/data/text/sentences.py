"""Splitting a paragraph into sentences, and joining their translations."""

import importlib.util

import regex

from sockeye_like.core.extras import import_extra
from sockeye_like.data.text.scripts import CHINESE_OR_JAPANESE, plain_code

_INNER_END = regex.compile(r"[^\p{Sentence_Terminal}…]*+.\P{L}*+\p{L}")
#: A short word before a period may be an abbreviation.
_LIKELY_END = regex.compile(r"""(\p{Ll}{3}\.|[!?])["'”’»“)]*\s+["'„“«¿¡(]*[\p{Lu}\p{Lo}]|[。！？।؟]\s*\p{L}""")
#: Thai has no spaces between words, but it has them between sentences.
_NO_SPACE_AFTER = regex.compile(f"([{CHINESE_OR_JAPANESE}。！？」』）；：，、][…”’]*)$")
#: In characters. The time that sentencex takes grows with the square of a text's length.
_WINDOW = 10_000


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
        own = [first + start for start in _starts_in(text[first:end], language)]
        starts += own
        # The next window begins with the sentence that this one has cut.
        first = own[-1] if end < len(text) and own and own[-1] > first + _WINDOW // 2 else end
    return starts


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


def space_after(translation: str) -> str:
    return "" if _NO_SPACE_AFTER.search(translation[-8:]) else " "
