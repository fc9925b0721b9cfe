"""A source, a target and their factors: in files that match line for line, or in the columns of one."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction
from sockeye_like.data.tables.columns import TextColumns
from sockeye_like.data.tables.formats import (
    format_of,
    read_plain_lines,
    read_texts,
    refuse_corpus_as_plain_text,
    report,
)
from sockeye_like.data.tables.table import Row as TableRow
from sockeye_like.data.tables.table import Rows, Table
from sockeye_like.data.text.fields import FieldColumns, has_conversations, read_with_fields
from sockeye_like.data.text.options import CorpusOptions, ValidationOptions
from sockeye_like.storage.checksums import digest_of
from sockeye_like.storage.lines import in_chunks, is_blank, split_tokens
from sockeye_like.tokenizers.prompts import TERMS
from sockeye_like.tokenizers.tokenizer import REJECTED, split_tag

#: The lines of the source and the target, and then of the source's factors and the target's, or of the fields
Row = tuple[str, ...]
TableReader = Callable[[Table], Rows]
#: Work on this many rows at once stays in C and in the CPU's cache.
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Fingerprint:
    lines: int
    digest: str

    def __str__(self) -> str:
        return f"{self.lines} lines with digest {self.digest}"


class CorpusFile:
    """A table with both sides, which is read several times. What it leaves out is reported once."""

    def __init__(
        self, path: str, encoding: str, columns: TextColumns, copy: str | None = None, read: TableReader = read_texts
    ) -> None:
        self.path, self._copy, self._read_table = path, copy, read
        self._new_table = functools.partial(Table, path, encoding, columns, copy)
        self._is_reported = False
        self._kept: list[TableRow] = []

    def rows(self, on_line: Callable[[int], object] | None = None) -> Iterator[Row]:
        if not (self._kept or format_of(self.path, self._copy).is_streamed):
            self._kept = list(self._read())
        for line, texts in self._kept or self._read():
            if on_line:
                on_line(line)
            yield tuple(texts)

    def _read(self) -> Iterator[TableRow]:
        table = self._new_table()
        yield from self._read_table(table)
        if not self._is_reported:
            self._is_reported = True
            report(table)


@dataclass(frozen=True)
class ParallelText:
    """A side without a file, such as a language model's source, has empty lines."""

    source: str
    target: str
    encoding: str
    source_factors: Sequence[str] = ()
    target_factors: Sequence[str] = ()
    #: The side whose lines begin with a language tag. In a row the tag always heads the target.
    tag_side: str | None = None
    languages: Direction = (None, None)
    #: The file that has both sides. `source` and `target` are then its path.
    corpus: CorpusFile | None = None
    #: The files to read in place of pipes
    copies: Mapping[str, str] = field(default_factory=dict)
    #: The names of a row's further columns, and their files if it has any. Plain text has them empty.
    fields: Sequence[str] = ()
    field_files: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.corpus.path if self.corpus else " and ".join(filter(None, (self.source, self.target)))

    @property
    def paths(self) -> list[str]:
        return list(
            filter(None, (self.source, self.target, *self.source_factors, *self.target_factors, *self.field_files))
        )

    def rows(self, on_line: Callable[[int], object] | None = None) -> Iterator[Row]:
        """Rows are lines, except in a `corpus`, which tells `on_line` where each begins."""
        rows = self.corpus.rows(on_line) if self.corpus else itertools.chain.from_iterable(self._aligned())
        if not (self.source and self.target):
            rows = ((row[0], "", *row[1:]) if self.source else ("", *row) for row in rows)
        if self.fields and not (self.corpus or self.field_files):
            rows = ((*row, *[""] * len(self.fields)) for row in rows)
        if self.tag_side:
            return ((*with_tag_on_target(row[0], row[1], self.tag_side), *row[2:]) for row in rows)
        return self._with_factors_checked(rows) if self.source_factors or self.target_factors else rows

    def is_whole(self, row: Row) -> bool:
        return not (is_blank(row[1]) or (self.source and is_blank(row[0])))

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """Reads and checks the whole text. Its encoding, compression and line ends make no difference."""
        for path in () if self.corpus else filter(None, (self.source, self.target)):
            refuse_corpus_as_plain_text(path, self.copies.get(path), self.source == self.target)
        lines = 0

        def whole_rows() -> Iterator[bytes]:
            nonlocal lines
            done = 0
            for chunk in in_chunks(self.rows(), _ROWS_AT_ONCE):
                texts = list(map(str.strip, itertools.chain.from_iterable(chunk)))
                if all(texts):
                    lines = done + len(chunk)
                else:
                    whole = {number: row for number, row in enumerate(chunk, done + 1) if self.is_whole(row)}
                    texts, lines = [text.strip() for row in whole.values() for text in row], max(whole, default=lines)
                done += len(chunk)
                yield "\n".join([*texts, ""]).encode()

        digest = digest_of(whole_rows())
        if not lines:
            problem = "hold no line with text on both sides" if self.source else "holds no text"
            raise UserError(f"{self.name} {problem}.")
        return Fingerprint(lines, digest)

    def _aligned(self) -> Iterator[list[Row]]:
        """Blank lines at the end of one file are no reason to refuse it."""
        readers = [read_plain_lines(path, self.encoding, self.copies.get(path)) for path in self.paths]
        rows, done = itertools.zip_longest(*readers), 0
        for chunk in in_chunks(rows, _ROWS_AT_ONCE):
            if None in chunk[-1]:
                aligned = [row for row in chunk if None not in row]
                yield aligned
                self._check_surplus(done + len(aligned), itertools.chain(chunk[len(aligned) :], rows))
                return
            yield chunk
            done += len(chunk)

    def _check_surplus(self, done: int, rows: Iterator[Sequence[str | None]]) -> None:
        counts, all_blank = [done] * len(self.paths), True
        for row in rows:
            for file, line in enumerate(row):
                if line is not None:
                    counts[file] += 1
                    all_blank &= is_blank(line)
        if not all_blank:
            other = next(file for file, count in enumerate(counts) if count != counts[0])
            raise UserError(
                f"{self.paths[0]} has {counts[0]} lines, but {self.paths[other]} has {counts[other]}. "
                "They must match line for line. Only LF ends a line."
            )

    def _with_factors_checked(self, rows: Iterator[Row]) -> Iterator[Row]:
        factors = [*((0, path) for path in self.source_factors), *((1, path) for path in self.target_factors)]
        for number, row in enumerate(rows, 1):
            counts = [len(split_tokens(line)) for line in row]
            for (side, path), count in zip(factors, counts[2:], strict=True):
                if count != counts[side]:
                    raise UserError(
                        f"{path}, line {number}: {count} tokens, but {(self.source, self.target)[side]} has "
                        f"{counts[side]} there. A factor has one token for each of the text's."
                    )
            yield row


@dataclass(frozen=True)
class TextFiles:
    """Opens the training and validation text that the flags name."""

    options: CorpusOptions
    #: A direction for each corpus, or one for all
    directions: Sequence[Direction] = ((None, None),)
    has_source: bool = True
    copies: Mapping[str, str] = field(default_factory=dict)
    read_table: TableReader = read_texts
    #: Those of the prompt, and then the rejected translation, as far as they are wanted
    fields: Sequence[str] = ()

    @property
    def has_conversations(self) -> bool:
        options = self.options
        paths = options.corpus[:1] if self.has_source and not options.columns else ()
        return any(has_conversations(path, options.encoding, self.copies.get(path)) for path in paths)

    def training(self) -> list[ParallelText]:
        """The corpora of --source and --target, then those of --corpus."""
        options, tag_side = self.options, self.options.language_tag
        count = len(options.target) + len(options.corpus)
        if count and len(self.directions) not in (1, count):
            raise UserError(f"--source-lang and --target-lang take one language, or one for each of {count} corpora.")
        directions = itertools.cycle(self.directions)
        columns = FieldColumns(fields=self.fields)
        plain = [
            self._plain(source, target, options.factors.files, tag_side, next(directions), columns)
            for source, target in itertools.zip_longest(options.source, options.target, fillvalue="")
        ]
        return plain + [self._of_corpus(path, tag_side, next(directions), columns) for path in options.corpus]

    def validation(self, options: ValidationOptions, tag_side: str | None) -> ParallelText | None:
        columns, languages = FieldColumns(fields=self.fields, optional=(TERMS, REJECTED)), self.directions[0]
        if options.validation_corpus:
            return self._of_corpus(options.validation_corpus, tag_side, languages, columns)
        if options.validation_target:
            source = options.validation_source or ""
            return self._plain(source, options.validation_target, options.factors, tag_side, languages, columns)
        return None

    def _plain(
        self,
        source: str,
        target: str,
        factors: Sequence[Sequence[str]],
        tag_side: str | None,
        languages: Direction,
        columns: FieldColumns,
    ) -> ParallelText:
        if problem := columns.lacking([]):
            raise UserError(f"{target} is plain text, and {problem}. Give a table as --corpus or --validation-corpus.")
        encoding, copies = self.options.encoding, self.copies
        return ParallelText(
            source, target, encoding, factors[0], factors[1], tag_side, languages, None, copies, self.fields
        )

    def _of_corpus(self, path: str, tag_side: str | None, languages: Direction, columns: FieldColumns) -> ParallelText:
        options, sides = self.options, languages if self.has_source else languages[1:]
        wanted, read = TextColumns(sides, options.columns), self.read_table
        if self.fields:
            wanted, read = dataclasses.replace(columns, languages=sides, given=options.columns), read_with_fields
        file, source = CorpusFile(path, options.encoding, wanted, self.copies.get(path), read), path * self.has_source
        return ParallelText(source, path, options.encoding, (), (), tag_side, languages, file, fields=self.fields)


def fingerprint_of(texts: Sequence[ParallelText]) -> str:
    return ", ".join(str(text.fingerprint) for text in texts)


def with_tag_on_target(source: str, target: str, tag_side: str) -> tuple[str, str]:
    """A line that holds nothing but its tag is blank."""
    if tag_side == "source":
        tag, source = split_tag(source)
    else:
        tag, target = split_tag(target)
    return source, "" if is_blank(target) else f"{tag} {target}"
