"""The further columns of a corpus: a prompt's fields, conversations, and rejected translations."""

import contextlib
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from sockeye_like.core.errors import UserError
from sockeye_like.data.tables.columns import TextColumns
from sockeye_like.data.tables.formats import read_table, read_texts
from sockeye_like.data.tables.table import Header, Rows, Table, quoted
from sockeye_like.tokenizers.prompts import (
    DOCUMENT,
    LINE_BREAK,
    MESSAGES,
    PREVIOUS,
    TERMS,
    Documents,
    field_text,
    turns_of,
)
from sockeye_like.tokenizers.tokenizer import REJECTED


@dataclass(frozen=True)
class FieldColumns(TextColumns):
    fields: Sequence[str] = ()
    #: Those that are empty where the corpus lacks them
    optional: Sequence[str] = (TERMS,)
    may_vary = True
    nested = (TERMS, MESSAGES)

    def rate_header(self, cells: Sequence[str]) -> Header:
        is_named = any(_place_of(name, cells) is not None for name in (*self.fields, DOCUMENT))
        return max(super().rate_header(cells), Header.LIKELY if is_named else Header.NO)

    def choose(self, table: Table, names: Sequence[str], is_ordered: bool = False) -> list[int]:
        """The source and the target, unless the corpus has conversations, and then the columns of the fields."""
        wanted = [*self.fields, *([DOCUMENT] if PREVIOUS in self.fields else [])]
        places = {name: place for name in wanted if (place := _place_of(name, names)) is not None}
        if problem := self.lacking(places):
            raise table.bad_columns(names, f"and {problem}.")
        others = ["" if place in places.values() else name for place, name in enumerate(names)]
        try:
            sides = [] if MESSAGES in self.fields else super().choose(table, others, is_ordered)
        except UserError as error:
            raise UserError(str(error).replace(quoted(others), quoted(names))) from error
        return [*sides, *places.values()]

    def lacking(self, names: Collection[str]) -> str | None:
        """Says which field has no column among the `names`, if one has none."""
        for name in self.fields:
            if name not in (*names, *self.optional) and not (name == PREVIOUS and DOCUMENT in names):
                if name == REJECTED:
                    return f"--preference-loss needs a column {REJECTED}"
                return f"the prompt's {{{name}}} needs a column {DOCUMENT if name == PREVIOUS else name}"
        return None


def read_with_fields(table: Table) -> Rows:
    """Each row has the source, the target and the fields. A conversation gives one for each answer."""
    columns, documents = table.columns, Documents()
    assert isinstance(columns, FieldColumns)
    sides = 0 if MESSAGES in columns.fields else 2
    for line, cells in read_texts(table):
        names = {name.strip().casefold(): cell for name, cell in zip(table.names[sides:], cells[sides:], strict=False)}
        given = {name: names[name.casefold()] for name in (*columns.fields, DOCUMENT) if name.casefold() in names}
        if problem := columns.lacking(given):
            raise table.bad_row(line, f"{problem}.")
        try:
            if TERMS in given:
                given[TERMS] = _terms_in(given[TERMS])
            for source, target, earlier in _exchanges(given[MESSAGES]) if not sides else [(*cells[:2], "")]:
                values = documents.with_previous(source, given) | {MESSAGES: earlier}
                yield line, [source, target, *(values.get(name, "") for name in columns.fields)]
        except (ValueError, RecursionError) as error:
            raise table.bad_row(line, f"{error}.") from error


def has_conversations(path: str, encoding: str, copy: str | None) -> bool:
    with contextlib.suppress(UserError, StopIteration, ValueError, RecursionError):
        table = Table(path, encoding, FieldColumns(fields=[MESSAGES]), copy)
        with contextlib.closing(read_table(table)) as rows:  # type: ignore[type-var]
            _, cells = next(rows)
            # A table without a header has no column of that name, whatever its first cell holds.
            return bool(table.names) and isinstance(json.loads(cells[0]), list)
    return False


def _terms_in(cell: str) -> str:
    """The cell holds the field's text, or a JSON object from each term to its translation."""
    try:
        terms = json.loads(cell)
    except json.JSONDecodeError:
        return cell
    if isinstance(terms, list):
        raise ValueError(f'"{TERMS}" must be text, or an object such as {{"files": "Datei"}}, and not a list')
    return " ".join(field_text(TERMS, terms).splitlines()) if isinstance(terms, dict) else cell


def _exchanges(messages: str) -> Iterator[tuple[str, str, str]]:
    """The user's turn, the assistant's, and the turns before those."""
    turns = turns_of(json.loads(messages))
    if "assistant" not in dict(turns):
        raise ValueError("the conversation has no turn of the assistant, so there is nothing to learn")
    for place, (role, _) in enumerate(turns):
        if role == "assistant":
            asked, answered = (
                text.replace("\r\n", "\n").replace("\n", LINE_BREAK) for _, text in turns[place - 1 : place + 1]
            )
            yield asked, answered, json.dumps(turns[: place - 1], ensure_ascii=False)


def _place_of(field: str, names: Sequence[str]) -> int | None:
    return next((place for place, name in enumerate(names) if name.strip().casefold() == field.casefold()), None)
