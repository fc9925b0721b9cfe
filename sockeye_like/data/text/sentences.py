"""Splitting a paragraph into sentences, and joining their translations."""

import importlib.util

import regex

from sockeye_like.core.extras import import_extra
from sockeye_like.data.text.scripts import plain_code

_INNER_END = regex.compile(r"[^\p{Sentence_Terminal}…]*+.\P{L}*+\p{L}")
#: A short word before a period may be an abbreviation.
_LIKELY_END = regex.compile(r"""(\p{Ll}{3}\.|[!?])["'”’»“)]*\s+["'„“«¿¡(]*[\p{Lu}\p{Lo}]|[。！？।؟]\s*\p{L}""")
#: Thai has no spaces between words, but it has them between sentences.
_NO_SPACE_AFTER = regex.compile(r"([\p{Han}\p{Hiragana}\p{Katakana}。！？」』）；：，、…][”’]*)$")


def can_split_sentences() -> bool:
    return importlib.util.find_spec("sentencex") is not None


def may_be_paragraph(line: str) -> bool:
    """A quick guess that needs no library."""
    return bool(_LIKELY_END.search(line))


def sentence_starts(text: str, language: str | None) -> list[int]:
    """Where each sentence but the first begins."""
    if not _INNER_END.match(text):
        return []
    sentencex = import_extra("sentencex", "data", "Splitting sentences")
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
