"""A glossary: terms of the source, and what each must be translated as."""

import collections
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import regex

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import IN_WORD, Direction
from sockeye_like.data.tables.columns import TextColumns
from sockeye_like.data.tables.formats import format_of, read_texts, report
from sockeye_like.data.tables.headings import heading_of, words_of
from sockeye_like.data.tables.table import Table
from sockeye_like.data.tables.tbx import FORBIDDEN
from sockeye_like.process.pipes import copies_of_pipes
from sockeye_like.storage.lines import is_blank

_WORD_OR_SIGN = regex.compile(rf"{IN_WORD}+|\S")
_MOST_WORDS = 50
_REMEDY = "Head the column of the terms with source, and that of their translations with target."
_STATUS_WORDS = {"status", "forbidden", "deprecated", "fuzzy"}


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
            columns = _TermColumns(languages, remedy=_REMEDY, has_sentences=False)
            table = Table(path, encoding, columns, copies.get(path))
            entries = list(_entries(table))
            if format_of(path, table.copy).is_export:
                entries = list(_enforceable(table, entries))
        if not entries:
            raise UserError(f"The glossary {path} holds no terms{f': {table.summary()}' if table.summary() else ''}.")
        report(table)
        return cls((entry.place, entry.term, entry.translation) for entry in entries)

    @classmethod
    def of(cls, terms: Mapping[str, str]) -> "Glossary":
        return cls(("The glossary", str(term), str(translation)) for term, translation in terms.items())

    def translations_for(self, text: str) -> list[str]:
        return list(dict.fromkeys(self._terms[key] for key in self._terms_in(text)))

    def covers(self, span: str, text: str) -> bool:
        """Whether a term of `text` has this span in it, as ``A4 paper`` has a code."""
        wanted = f" {' '.join(_words(span))} ".lower()
        return any(wanted in f" {' '.join(key)} ".lower() for key in self._terms_in(text))

    def _terms_in(self, text: str) -> Iterator[tuple[str, ...]]:
        """Terms match whole words. The longest wins, and one in lower case matches any case."""
        words, start = _words(text), 0
        lower = tuple(map(str.lower, words))
        while start < len(words):
            keys = (spelling[start : start + length] for length in self._lengths for spelling in (words, lower))
            if key := next((candidate for candidate in keys if candidate in self._terms), ()):
                yield key
            start += len(key) or 1


class _TermColumns(TextColumns):
    def choose(self, table: Table, names: Sequence[str], is_ordered: bool = False) -> list[int]:
        """The term, its translation, and any columns of their status."""
        statuses = [place for place, name in enumerate(names) if _STATUS_WORDS.intersection(words_of(name))]
        places = super().choose(table, names, is_ordered)
        # Where each language has such columns, they follow it.
        counts, language = collections.Counter(names), places[0]
        for place, name in enumerate(names):
            if place not in statuses:
                language = place if heading_of(name).language else language
            elif counts[name] == 1 or language in places[:2]:
                places += [place] if place not in places else []
        return places


class _Entry(NamedTuple):
    line: int
    place: str
    term: str
    translation: str


def _entries(table: Table) -> Iterator[_Entry]:
    for line, (term, translation, *statuses) in read_texts(table):
        # A column named forbidden says yes or no, and one named status says the word.
        marks = " ".join(
            name if status.strip().lower() in ("true", "yes", "1", "x") else status
            for name, status in zip(table.names[2:], statuses, strict=False)
        ).lower()
        if FORBIDDEN.search(marks) or "fuzzy" in marks:
            table.leave_out(line, "fuzzy" if "fuzzy" in marks else "forbidden")
        elif is_blank(term) or is_blank(translation):
            table.leave_out(line, "untranslated")
        else:
            yield _Entry(line, table.place(line), term, translation)


def _enforceable(table: Table, entries: Sequence[_Entry]) -> Iterator[_Entry]:
    """A termbase has a word once for each of its meanings, and nothing tells which of them a sentence has."""
    translations = collections.defaultdict[tuple[str, ...], set[str]](set)
    for entry in entries:
        translations[_words(entry.term)].add(" ".join(entry.translation.split()))
    for entry in entries:
        if max(len(key := _words(entry.term)), len(_words(entry.translation))) > _MOST_WORDS:
            table.leave_out(entry.line, f"longer than {_MOST_WORDS} words")
        elif len(translations[key]) > 1:
            table.leave_out(entry.line, "having several translations")
        else:
            yield entry


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORD_OR_SIGN.findall(unicodedata.normalize("NFC", text).replace("’", "'")))
