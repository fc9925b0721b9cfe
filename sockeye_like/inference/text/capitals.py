"""Reading a sentence in capitals or in title case as a model is used to."""

from collections.abc import Callable

import regex

from sockeye_like.tokenizers.terms import LONGEST_WORD, lemma_of

_WORD = regex.compile(r"\b[\p{L}\p{M}'’]+\b")
#: A word that begins in lower case, or a letter of a script without case, as beside an acronym in Chinese
_NO_CAPITAL = regex.compile(r"(?<![\p{L}\p{M}\p{N}'’-])\p{Ll}|(?![ªº])\p{Lo}")
_LEAST_CAPITALS = 4
#: A model that was trained on capitals has pieces for them, and gains less than this.
_MOST_TOKENS = 0.75


def is_capitalized(text: str) -> bool:
    """Whether every word begins with a capital."""
    return (
        not _NO_CAPITAL.search(text)
        and sum(letter.isupper() and letter.isalpha() for letter in text) >= _LEAST_CAPITALS
    )


def as_continued(source: str, translation: str, language: str | None) -> str:
    """A model takes a clause for a whole sentence, and begins it with a capital that the word may not have."""
    word = translation.partition(" ")[0].replace("’", "'").partition("'")[0]
    is_plain = language and word.istitle() and word not in source and lemma_of(word[:LONGEST_WORD], language).islower()
    return translation[0].lower() + translation[1:] if is_plain and source[:1].islower() else translation


def in_ordinary_case(text: str, split: Callable[[str], list[str]]) -> str | None:
    """The text recased, or None unless every word begins with a capital and the model is not used to that."""
    if not is_capitalized(text):
        return None
    is_upper, first = text.isupper(), next(place for place, letter in enumerate(text) if letter.isalnum())

    def recased(match: "regex.Match[str]") -> str:
        lower, capitalized = match[0].lower(), match[0].capitalize()
        if match.start() <= first or match[0].replace("’", "'").partition("'")[0] == "I":
            return capitalized if is_upper else match[0]
        # The tokenizer has learned its longest pieces from the spelling that is usual.
        spellings = (lower, capitalized, match[0]) if is_upper or len(lower) == 1 else (match[0], lower)
        return min(spellings, key=lambda word: len(split(f"a {word}")))

    ordinary = _WORD.sub(recased, text)
    return ordinary if len(split(ordinary)) <= _MOST_TOKENS * len(split(text)) else None
