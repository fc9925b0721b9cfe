"""A glossary: terms of the source, and what each must be translated as."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping

import regex

from sockeye_like.config.pretrained import Direction
from sockeye_like.core.errors import UserError
from sockeye_like.data.pipes import copies_of_pipes
from sockeye_like.data.text.corpora.columns import CorpusFile
from sockeye_like.data.text.corpora.formats import read_corpus
from sockeye_like.data.text.scripts import IN_WORD

_WORD_OR_SIGN = regex.compile(rf"{IN_WORD}+|\S")
_MOST_WORDS = 50
_REMEDY = "Head the column of the terms with source, and that of their translations with target."


class Glossary:
    def __init__(self, entries: Iterable[tuple[str, str, str]]) -> None:
        """Each entry is a place to name in an error, a term and its translation."""
        self._terms: dict[tuple[str, ...], str] = {}
        for place, term, translation in entries:
            key, translation = _words(term), " ".join(translation.split())
            if not (key and translation):
                raise UserError(f"{place}: a term or its translation is blank.")
            if max(len(key), len(_words(translation))) > _MOST_WORDS:
                raise UserError(f"{place}: a term may have at most {_MOST_WORDS} words.")
            if (earlier := self._terms.setdefault(key, translation)) != translation:
                raise UserError(f"{place}: {term!r} is {translation!r} here, but {earlier!r} before. Keep one.")
        self._lengths = sorted(set(map(len, self._terms)), reverse=True)

    @classmethod
    def read(cls, path: str, encoding: str, languages: Direction) -> "Glossary":
        with copies_of_pipes([path]) as copies:
            rows = read_corpus(CorpusFile(path, encoding, languages, copy=copies.get(path), remedy=_REMEDY))
            glossary = cls((f"{path}, line {line}", term, translation) for line, (term, translation) in rows)
        if not glossary._terms:
            raise UserError(f"The glossary {path} holds no terms.")
        return glossary

    @classmethod
    def of(cls, terms: Mapping[str, str]) -> "Glossary":
        return cls(("The glossary", str(term), str(translation)) for term, translation in terms.items())

    def translations_for(self, text: str) -> list[str]:
        return list(dict.fromkeys(self._terms[key] for key in self._terms_in(text)))

    def covers(self, span: str, text: str) -> bool:
        """Whether a term of `text` has this span in it, as ``A4 paper`` has a code."""
        own = f" {' '.join(_words(span))} ".lower()
        return any(own in f" {' '.join(key)} ".lower() for key in self._terms_in(text))

    def _terms_in(self, text: str) -> Iterator[tuple[str, ...]]:
        """As whole words. The longest wins, and one in lower case matches any case."""
        words, start = _words(text), 0
        lower = tuple(map(str.lower, words))
        while start < len(words):
            keys = (own[start : start + length] for length in self._lengths for own in (words, lower))
            if key := next((one for one in keys if one in self._terms), ()):
                yield key
            start += len(key) or 1


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORD_OR_SIGN.findall(unicodedata.normalize("NFC", text).replace("’", "'")))
