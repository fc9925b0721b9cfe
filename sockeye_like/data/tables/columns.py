"""Which columns of a table, or which languages of its entries, are the source and the target."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import may_be_same, plain_code, unspaced_characters
from sockeye_like.data.tables.headings import Fit, Heading, heading_of, words_of
from sockeye_like.data.tables.table import Header, Table, quoted
from sockeye_like.data.tables.xml_stream import Element
from sockeye_like.storage.lines import is_blank

_ONE_COLUMN = "A .tsv file needs tabs, and a .csv file may have any delimiter. A corpus in plain text takes -s and -t."
_ROW_LABELS = {"", "id", "index", "key"}
#: A first row of labels is suspect above this many rows, if at most this share of them are labels too.
_LEAST_SENTENCES, _MOST_LABELS = 20, 0.02
#: The languages of a file are chosen by so many of its first entries.
ENTRIES_SAMPLED = 1000

Value = TypeVar("Value")


@dataclass(frozen=True)
class TextColumns:
    #: Those of the source and the target, or that of a language model's text
    languages: Sequence[str | None] = (None, None)
    #: The columns that the user has chosen, by name or number: one for each language, or none
    given: Sequence[str] = ()
    #: What to advise where the columns are not clear
    remedy: str = "Choose with --columns, by name or number from 1, or name them for --source-lang and --target-lang."
    #: Whether a first row stands out as a header by being short
    has_sentences: bool = True
    may_vary = False
    #: The keys whose lists and objects are read whole, as JSON
    nested: ClassVar[Sequence[str]] = ()

    def rate_header(self, cells: Sequence[str]) -> Header:
        if named := [name for name in self.given if not name.isdecimal()]:
            return Header.CERTAIN if all(self._named(name, cells) for name in named) else Header.NO
        names, count = [cell.strip() for cell in cells if not is_blank(cell)], len(self.languages)
        # pandas numbers the columns that have no names.
        if len(names) > 1 and names == list(map(str, range(len(names)))):
            return Header.LIKELY
        headings = self._headings(names)
        understood = {heading for heading in headings if heading.fit <= Fit.KNOWN}
        languages = {plain_code(heading.language) for heading in headings} - {""}
        # Cells that mean the same, as in "Text,Text" or "English,Englisch", are a pair.
        if len(understood) >= count:
            # Codes such as "it,es" may be a pair of words, unless they are the wanted ones.
            spelled_out = {
                plain_code(heading.language)
                for name, heading in zip(names, headings, strict=True)
                if len(name) > 3 and heading.language and heading in understood
            }
            is_clear = count == 2 and (len(spelled_out) > 1 or self._by_meaning(names, Fit.KNOWN, needs_names=True))
            return Header.CERTAIN if is_clear else Header.LIKELY
        wanted = {place for code in self.languages if code for place in self._named(code, names)}
        if len({names[place].casefold() for place in wanted}) >= count and len(languages) != 1:
            return Header.LIKELY
        if count == 1 or not all(len(name.split()) <= 6 for name in names):
            return Header.NO
        if len(languages) > 1 or {"source", "target"} <= {heading.role for heading in headings}:
            return Header.LIKELY
        # Beside "English" or "Source text" may stand a name that we do not know.
        telling = [
            heading
            for place, heading in enumerate(headings)
            if heading in understood
            and not heading.is_metadata
            and (len(names[place]) > 3 if place in wanted else heading.role == "source" and len(heading.words) > 1)
        ]
        has_unknown = any(heading.fit is Fit.NONE for heading in headings)
        return Header.LIKELY if telling and has_unknown else Header.NO

    def choose(self, table: Table, names: Sequence[str], is_ordered: bool = False) -> list[int]:
        if self.given:
            places = _unique([_numbered(name, len(names)) or self._named(name, names) for name in self.given])
        else:
            choices = (self._by_meaning(names, fit) for fit in (Fit.PLAIN, Fit.KNOWN, Fit.PARTLY))
            places = next(filter(None, choices), []) or self._by_order(names, is_ordered)
        if not places:
            wanted = " and ".join(self.given or filter(None, self.languages))
            problem = f"and it is not clear which to take{f' for {wanted}' if wanted else ''}. {self.remedy}"
            raise table.bad_columns(names, problem)
        return places

    def choose_without_header(self, table: Table, rows: Sequence[Sequence[str]], width: int) -> list[int]:
        if self.given:
            is_numbered = all(name.isdecimal() for name in self.given)
            return self.choose(table, [str(place + 1) for place in range(width)] if is_numbered else rows[0])
        places = sorted({place for cells in rows for place, cell in enumerate(cells[:width]) if not is_blank(cell)})
        if len(places) < len(self.languages):
            raise UserError(f"{table.name} has only one column. {_ONE_COLUMN if table.unit == 'line' else ''}".strip())
        if len(places) > len(self.languages):
            raise UserError(f"{table.name} has {len(places)} columns, beginning with {quoted(rows[0])}. {self.remedy}")
        whole = [cells for cells in rows if sum(not is_blank(cell) for cell in cells[:width]) == len(places)]
        labels = [all(_is_label(cells[place]) for place in places) for cells in whole]
        stands_out = len(labels) > _LEAST_SENTENCES and labels[0] and sum(labels[1:]) <= _MOST_LABELS * len(labels)
        if stands_out and self.has_sentences:
            numbers = " ".join(str(place + 1) for place in places)
            raise UserError(
                f"{table.name} begins with {quoted(whole[0])}, which looks like a header above its sentences. If it is "
                f"one, name its columns with --columns. If it is text, give --columns {numbers}."
            )
        return places

    def looks_wanted(self, name: str, chosen: Sequence[str]) -> bool:
        heading, *others = self._headings([name, *chosen])
        if self.given or heading.is_metadata:
            return False
        if heading.language:
            return plain_code(heading.language) in {plain_code(other.language) for other in others}
        return bool(heading.role)

    def choose_sides(self, table: Table, source: str, target: str) -> list[int]:
        """Orders the sides of a file that declares them. The result is empty if their languages do not fit."""
        declared = [source, target]
        if self.given:
            names = [
                f"{side} {language}".strip() for side, language in zip(("source", "target"), declared, strict=True)
            ]
            by_role = {"source": "1", "msgid": "1", "target": "2", "msgstr": "2"}
            return TextColumns(self.languages, [by_role.get(name, name) for name in self.given]).choose(table, names)

        def agreement(places: list[int]) -> int:
            """How well the declared languages match the wanted ones. It is negative where one differs."""
            pairs = [(declared[place], code) for place, code in zip(places, self.languages, strict=True) if code]
            known = [(language, code) for language, code in pairs if language]
            if any(plain_code(language) != plain_code(code) for language, code in known):
                return -1
            return sum(1 + may_be_same(language, code) for language, code in known)

        best = max([[0, 1], [1, 0]] if len(self.languages) == 2 else [[1], [0]], key=agreement)
        return best if agreement(best) >= 0 else []

    def _headings(self, names: Sequence[str]) -> list[Heading]:
        languages = list(filter(None, self.languages))
        return [heading_of(name, languages) for name in names]

    def _named(self, wanted: str, names: Sequence[str], fit: Fit = Fit.KNOWN) -> list[int]:
        """The columns whose names are spelled as `wanted`, or else those of the same language."""
        words = words_of(wanted)
        same = [place for place, name in enumerate(names) if len(name) < 200 and words_of(name) == words]
        if same:
            return [place for place in same if names[place] == wanted] or same
        candidates = [
            (place, heading.language)
            for place, heading in enumerate(self._headings(names))
            if heading.fit <= fit and heading.language and plain_code(heading.language) == plain_code(wanted)
        ]
        variant = wanted.casefold().replace("_", "-")
        return [place for place, code in candidates if code == variant != plain_code(wanted)] or [
            place for place, _ in candidates
        ]

    def _by_meaning(self, names: Sequence[str], fit: Fit, needs_names: bool = False) -> list[int]:
        """Finds each side by its language, or else by its role. Unless it `needs_names`, a leftover will do."""
        texts, headings = _text_columns(names), self._headings(names)
        if len(texts) > len(self.languages):
            texts = [place for place in texts if not headings[place].is_metadata]
        # "id" and "No." may only number the rows, so another column of Indonesian or Norwegian comes first.
        eligible = {place for place in texts if words_of(names[place]) != ["no"]}
        certain = [name if place in eligible else "" for place, name in enumerate(names)]
        numbering = [name if words_of(name) in (["id"], ["no"]) else "" for name in names]
        by_language = [self._named(code, certain, fit) if code else [] for code in self.languages]
        choices = []
        roles = ("source", "target") if len(self.languages) == 2 else ("text",)
        for code, role, places in zip(self.languages, roles, by_language, strict=True):
            others = [place for place in texts if not any(place in taken for taken in by_language)]
            if code:
                places = places or ([] if self._named(code, certain, Fit.PARTLY) else self._named(code, numbering))
                others = [place for place in others if may_be_same(headings[place].language.partition("-")[0], code)]
            fitting = [place for place in others if headings[place].fit <= fit]
            if not code and any(by_language):
                places = [place for place in fitting if headings[place].language]
            places = places or [place for place in fitting if headings[place].role == role]
            if not (places or needs_names):
                if not code and any(by_language):
                    places = others
                elif role == "source" and len(texts) == 2:
                    places = [place for place in fitting if headings[place].role == "text"]
            choices.append(places)
        return _unique(choices)

    def _by_order(self, names: Sequence[str], is_ordered: bool) -> list[int]:
        """Takes the columns in their order, unless a name says otherwise or might."""
        places, headings = _text_columns(names), self._headings(names)
        in_languages = [place for place in places if headings[place].language]
        if (in_languages and any(self.languages)) or not (is_ordered or len(self.languages) == 1):
            return []
        plainly = [place for place in in_languages if headings[place].fit <= Fit.KNOWN]
        places = next((some for some in (plainly, in_languages) if len(some) == len(self.languages)), places)
        if len(places) == len(self.languages) == 2:
            source, target = (headings[place] for place in places)
            has_unknown = any(headings[place].fit is Fit.NONE and not names[place].isdecimal() for place in places)
            if has_unknown or source.role == "target" != target.role or target.role == "source" != source.role:
                return []
        return places if len(places) == len(self.languages) else []


def text_columns(table: Table) -> TextColumns:
    """The wanted columns, for a format that holds nothing but text in several languages."""
    if not isinstance(table.columns, TextColumns):
        raise UserError(f"{table.path} holds translations, and is no list of recordings.")
    return table.columns


@dataclass(frozen=True)
class Language:
    code: str
    #: Whether its regional variants are not wanted
    is_exact: bool

    def pick(self, entry: Mapping[str, Value]) -> Value | None:
        if self.is_exact or self.code in entry:
            return entry.get(self.code)
        return next((value for code, value in entry.items() if plain_code(code) == self.code), None)


def language_of(table: Table, element: Element) -> str:
    if not (code := element.get("xml:lang") or element.get("lang")):
        raise table.bad_row(element.line, f"a <{element.name}> has no xml:lang.")
    return code.lower().replace("_", "-")


def choose_languages(table: Table, entries: Sequence[Collection[str]], source: str) -> list[Language]:
    """Picks a language for each side, from those of the first `entries` and the file's declared `source`."""
    columns = text_columns(table)
    asked = [code and code.lower().replace("_", "-") for code in columns.given or columns.languages]
    codes = list(dict.fromkeys(code for entry in entries for code in entry))
    # A memory often mixes en-US and en-GB. They are kept apart only where one is asked for, or an entry has both.
    apart = {plain_code(code) for code in asked if code and "-" in code and code in codes}
    apart |= {code for entry in entries for code, count in Counter(map(plain_code, entry)).items() if count > 1}
    merged = list(dict.fromkeys(code if plain_code(code) in apart else plain_code(code) for code in codes))
    merged.sort(key=lambda code: plain_code(code) != plain_code(source))
    is_ordered = plain_code(source) in map(plain_code, codes)
    if is_ordered and len(merged) == len(asked) and not any(asked):
        chosen = merged
    else:
        chosen = [merged[place] for place in table.choose(merged, is_ordered)]
    return [Language(code, plain_code(code) in apart) for code in chosen]


def _unique(choices: Sequence[Sequence[int]]) -> list[int]:
    places = [candidates[0] for candidates in choices if len(candidates) == 1]
    return places if len(set(places)) == len(choices) else []


def _numbered(name: str, count: int) -> list[int]:
    return [int(name) - 1] if name.isdecimal() and 0 < int(name) <= count else []


def _text_columns(names: Sequence[str]) -> list[int]:
    return [place for place, name in enumerate(names) if " ".join(words_of(name)) not in _ROW_LABELS]


def _is_label(cell: str) -> bool:
    cell = cell.strip()
    is_short = 0 < len(cell.split()) <= 2 and len(cell) <= 40 and unspaced_characters(cell) <= 5
    return is_short and (cell[-1].isalnum() or cell[-1] in ")]")
