"""A corpus file, and which of its columns are the source and the target."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sockeye_like.core.errors import UserError
from sockeye_like.data.text.scripts import is_language, plain_code

#: The number of a line in its file, and the text of each wanted column there
NumberedRows = Iterator[tuple[int, Sequence[str]]]

_SOURCES = {"source", "src", "input", "original", "prompt", "term"}
_TARGETS = {"target", "trg", "tgt", "output", "translation", "reference", "completion"}
_FILLERS = {"text", "sentence", "segment", "string", "term"}
_ROW_LABELS = {"id", "index", "key"}
_HEADINGS = _SOURCES | _TARGETS | _FILLERS | _ROW_LABELS


@dataclass(frozen=True)
class CorpusFile:
    path: str
    encoding: str = "utf-8"
    #: Of the source and the target, or of a language model's text alone
    languages: Sequence[str | None] = (None, None)
    #: As many names or numbers, or none
    columns: Sequence[str] = ()
    #: Where to read a pipe's content
    copy: str | None = None
    #: What to advise where the columns are not clear
    remedy: str = "Choose with --columns, by name or number from 1, or name them for --source-lang and --target-lang."

    def bad_row(self, line: int, problem: str, unit: str = "line") -> UserError:
        return UserError(f"{self.path}, {unit} {line}: {problem}")

    def is_header(self, cells: Sequence[str]) -> bool:
        if named := [name for name in self.columns if not name.isdecimal()]:
            return all(_matches(name, cells) for name in named)
        # The same word twice, as in "Text,Text", is a pair.
        known = {cell for cell in set(map(str.casefold, cells)) if _languages_in(cell) or _is_role(cell, _HEADINGS)}
        given = [language for language in self.languages if language and _matches(language, cells)]
        # Beside "English" may stand the name of a language that we do not know.
        names = [cell for cell in cells if cell.isalpha() and cell.istitle() and len(cell) > 3]
        is_named = len(set(names)) >= len(self.languages) and any(_matches(one, names) for one in given)
        return is_named or max(len(known), len(given)) >= len(self.languages)

    def choose(self, names: Sequence[str], is_ordered: bool = False) -> list[int]:
        """The places of the wanted columns. With `is_ordered`, the source may be known by coming first."""
        if self.columns:
            choices = [_matches(name, names) or _numbered(name, len(names)) for name in self.columns]
        else:
            choices = self._by_languages(names) or self._by_roles(names) or self._by_order(names, is_ordered)
        places = [own[0] for own in choices if len(own) == 1]
        if len(set(places)) != len(self.languages):
            wanted = " and ".join(self.columns or filter(None, self.languages))
            raise UserError(
                f"{self.path} has the columns {', '.join(repr(name[:40]) for name in names[:20])}, and it is not clear "
                f"which to take{f' for {wanted}' if wanted else ''}. {self.remedy}"
            )
        return places

    def _by_languages(self, names: Sequence[str]) -> list[list[int]]:
        # "id" and "No." may only number the rows, so another column of Indonesian or Norwegian comes first.
        certain = ["" if _words(name) in (["id"], ["no"]) else name for name in names]
        choices = [(_matches(one, certain) or _matches(one, names)) if one else [] for one in self.languages]
        if not any(choices):
            return []
        others = sorted(set(_text_columns(names)).difference(*choices))
        others = [place for place in others if _languages_in(names[place])] or others
        return [own if language else others for own, language in zip(choices, self.languages, strict=True)]

    def _by_roles(self, names: Sequence[str]) -> list[list[int]]:
        roles = [_SOURCES, _TARGETS] if len(self.languages) == 2 else [_FILLERS]
        choices = [[place for place, name in enumerate(names) if _is_role(name, own)] for own in roles]
        return choices if all(choices) else []

    def _by_order(self, names: Sequence[str], is_ordered: bool) -> list[list[int]]:
        places = _text_columns(names)
        in_languages = [place for place in places if _languages_in(names[place])]
        if (in_languages and any(self.languages)) or not (is_ordered or len(self.languages) == 1):
            return []
        return [[place] for place in (in_languages if len(in_languages) == len(self.languages) else places)]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def _is_role(name: str, roles: set[str]) -> bool:
    """Such as ``Source text``. A filler counts only where it stands alone."""
    words = [word for word in _words(name) if word not in _FILLERS] or _words(name)
    return len(words) == 1 and words[0] in roles


def _languages_in(name: str) -> str | None:
    """The plain code in a column's name such as ``de-DE``, ``German``, ``text_de`` or ``Target (de)``."""
    words = [word for word in _words(name) if word not in _SOURCES | _TARGETS | _FILLERS]
    # Outside of Hugging Face's translation objects, id is seldom Indonesian.
    if words == ["id"] and name != "translation.id":
        return None
    found = next(filter(is_language, (name, "-".join(words))), None)
    return found and plain_code(found)


def _matches(wanted: str, names: Sequence[str]) -> list[int]:
    """Those that are spelled the same, or else those of the same language."""
    same = [place for place, name in enumerate(names) if _words(name) == _words(wanted)]
    exact = [place for place in same if names[place] == wanted]
    return exact or same or [place for place, name in enumerate(names) if _languages_in(name) == plain_code(wanted)]


def _numbered(name: str, count: int) -> list[int]:
    return [int(name) - 1] if name.isdecimal() and 0 < int(name) <= count else []


def _text_columns(names: Sequence[str]) -> list[int]:
    return [place for place, name in enumerate(names) if " ".join(_words(name)) not in ("", *_ROW_LABELS)]
