"""A glossary: terms of the source, and what each must be translated as."""

import collections
import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction, plain_code
from sockeye_like.data.tables.columns import TextColumns
from sockeye_like.data.tables.formats import format_of, read_texts, report
from sockeye_like.data.tables.headings import heading_of, words_of
from sockeye_like.data.tables.table import Table
from sockeye_like.data.tables.tbx import FORBIDDEN
from sockeye_like.process.pipes import copies_of_pipes
from sockeye_like.storage.lines import is_blank
from sockeye_like.tokenizers.terms import LONGEST_WORD, WORD_OR_SIGN, Term, lemma_of

_Words = tuple[str, ...]
_MOST_WORDS = 50
_REMEDY = "Head the column of the terms with source, and that of their translations with target."
#: memoQ marks a forbidden term in its column Term_Info.
_STATUS = re.compile(r"\b(status|forbidden|deprecated|fuzzy|term info)\b")
#: A spreadsheet saves TRUE in its user's language, and pandas saves 1 as 1.0 in a column with gaps.
_YES = set("true yes y x 1 1.0 wahr ja vrai oui verdadero sí vero verdadeiro sim waar истина да".split())


class Glossary:
    def __init__(self, entries: Iterable[tuple[str, str, str]], behind: "Glossary | None" = None) -> None:
        """Each entry is a place to name in an error, a term and its translation. They go before those `behind`."""
        terms: dict[_Words, str] = {}
        for place, term, translation in entries:
            key, translation = _words(term), " ".join(translation.split())
            if not (key and translation):
                raise UserError(f"{place}: a term or its translation is blank.")
            if max(len(key), len(_words(translation))) > _MOST_WORDS:
                raise UserError(f"{place}: a term may have at most {_MOST_WORDS} words.")
            if (earlier := terms.setdefault(key, translation)) != translation:
                raise UserError(f"{place}: {term!r} is {translation!r} here, but {earlier!r} before. Keep one.")
        beginnings = dict.fromkeys(key[:end] for key in terms for end in range(1, len(key) + 1))
        self._terms: collections.ChainMap[_Words, str] = collections.ChainMap(
            terms, *(behind._terms.maps if behind else ())
        )
        self._beginnings: collections.ChainMap[_Words, None] = collections.ChainMap(
            beginnings, *(behind._beginnings.maps if behind else ())
        )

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
    def of(cls, terms: Mapping[str, str], behind: "Glossary | None" = None) -> "Glossary":
        return cls((("The glossary", str(term), str(translation)) for term, translation in terms.items()), behind)

    def terms_in(self, text: str, language: str | None) -> list[Term]:
        """Terms match whole words in any of their forms. The longest wins, and then the one that is as written."""
        words, terms, start = list(WORD_OR_SIGN.finditer(text)), [], 0
        spellings = [_spellings(word[0][:LONGEST_WORD], language or "en") for word in words]
        while start < len(words):
            keys: list[_Words] = [()]
            best: _Words = ()
            for choices in spellings[start : start + _MOST_WORDS]:
                if not (keys := [(*key, word) for key in keys for word in choices if (*key, word) in self._beginnings]):
                    break
                best = next((key for key in keys if key in self._terms), best)
            if best:
                terms.append(Term(words[start].start(), words[start + len(best) - 1].end(), self._terms[best]))
            start += len(best) or 1
        return terms


@functools.lru_cache(2**16)
def _spellings(word: str, language: str) -> _Words:
    """A term in lower case matches any case."""
    lemma = lemma_of(word := _normalized(word), language)
    return tuple(dict.fromkeys((word, word.lower(), lemma, lemma.lower())))


class _TermColumns(TextColumns):
    def choose(self, table: Table, names: Sequence[str], is_ordered: bool = False) -> list[int]:
        """The term, its translation, and any columns of their status."""
        sides, statuses = super().choose(table, names, is_ordered), []
        languages = [plain_code(heading_of(name).language) for name in names]
        # pandas numbers the columns that have the same name.
        titles = [" ".join(word for word in words_of(name) if not word.isdecimal()) for name in names]
        # Where each language has such columns, they name it or follow it.
        counts, owner = collections.Counter(titles), sides[0]
        for place, (title, language) in enumerate(zip(titles, languages, strict=True)):
            if place in sides or not _STATUS.search(title):
                owner = place if place in sides or language else owner
            elif language:
                statuses += [place] if any(languages[side] in (language, "") for side in sides) else []
            elif counts[title] == 1 or owner in sides:
                statuses.append(place)
        return [*sides, *statuses]


class _Entry(NamedTuple):
    line: int
    place: str
    term: str
    translation: str


def _entries(table: Table) -> Iterator[_Entry]:
    for line, (term, translation, *statuses) in read_texts(table):
        # A column named forbidden says yes or no, and one named status says the word.
        marks = " ".join(
            name if status.strip().lower() in _YES else status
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


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("’", "'")


def _words(text: str) -> _Words:
    return tuple(WORD_OR_SIGN.findall(_normalized(text)))
