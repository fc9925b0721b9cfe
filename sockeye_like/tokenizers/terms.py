"""How a term is shown to a model, and when a translation has it in some form."""

import contextlib
import functools
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import regex
import simplemma
from rapidfuzz.distance import Prefix

from sockeye_like.core.languages import IN_WORD, plain_code, unspaced_characters

WORD_OR_SIGN = regex.compile(rf"{IN_WORD}+|\S")
#: The signs of an annotation. Nearly every pretrained vocabulary has them.
MARKS = "[=]"
#: Forms of one word share so many first letters, and differ in so many last ones at most.
_LEAST_STEM, _LONGEST_ENDING = 4, 3
#: How many other words may stand among those of a term that are only similar to its own
_MOST_BETWEEN = 2
#: It bounds the memory of the words that are cached.
LONGEST_WORD = 200
_MARK = regex.compile(r"\p{M}")


class Term(NamedTuple):
    #: Where it is in the source
    start: int
    end: int
    translation: str


def annotated(source: str, terms: Iterable[Term]) -> str:
    """``two [files = fichier]``, after Dinu et al. (2019)."""
    parts, done = [], 0
    for start, end, translation in sorted(terms):
        parts.append(f"{source[done:start]}[{source[start:end]} = {translation}]")
        done = end
    return "".join(parts) + source[done:]


def folded(text: str) -> str:
    """Without case and accents, which inflection changes, as in Mann and Männer."""
    return _MARK.sub("", unicodedata.normalize("NFD", text.casefold())).replace("’", "'")


def is_form_of(word: str, other: str) -> bool:
    """Both are `folded`."""
    stem, shorter = Prefix.similarity(word, other), min(len(word), len(other))
    if stem < _LEAST_STEM:
        return word == other or (stem == shorter == _LEAST_STEM - 1 and len(word) + len(other) - 2 * stem < stem)
    return max(len(word), len(other)) - stem <= _LONGEST_ENDING


@functools.lru_cache(2**16)
def lemma_of(word: str, language: str) -> str:
    """In a language that simplemma lacks, a word is its own lemma."""
    with contextlib.suppress(ValueError):
        return simplemma.lemmatize(word, {"no": "nb"}.get(code := plain_code(language), code))
    return word


def uses_term(translation: str, term: str, language: str | None = None) -> bool:
    """Whether each word of the term is there: inflected, within a compound, or with its prefix split off.

    Irregular forms, such as liest of lesen, need the `language`.
    """
    if unspaced_characters(term):
        return "".join(folded(term).split()) in "".join(folded(translation).split())
    words, wanted = (WORD_OR_SIGN.findall(folded(text)) for text in (translation, term))
    # Inflection also changes articles and prepositions.
    telling = [word for word in wanted if len(word) >= _LEAST_STEM - 1 or word.isdigit()] or wanted
    if not language or all(word in words for word in telling):
        return all(_has_form(words, word) for word in telling)
    forms = [form for word in WORD_OR_SIGN.findall(translation) for form in _forms(word, language)]
    if not all(_has_form(forms, word) for word in telling):
        return False
    lemmas = dict(_forms(word, language) for word in WORD_OR_SIGN.findall(term))
    if len(telling) < 2 or all(any(word in form or lemmas.get(word) == form for form in forms) for word in telling):
        return True
    # Far from the term's other words, a word that is merely similar translates something else.
    size = 2 * (len(wanted) + _MOST_BETWEEN)
    stretches = (forms[start : start + size] for start in range(0, len(forms), 2))
    return any(all(_has_form(near, word) for word in telling) for near in stretches)


def _forms(word: str, language: str) -> tuple[str, str]:
    return folded(word), folded(lemma_of(word[:LONGEST_WORD], language))


def _has_form(words: Sequence[str], wanted: str) -> bool:
    rests = [wanted, *(wanted.removeprefix(word) for word in words if len(word) > 1 and wanted.startswith(word))]
    is_long = len(wanted) >= _LEAST_STEM
    return any((is_long and wanted in word) or is_form_of(word, rest) for rest in filter(None, rests) for word in words)
