"""Files that match line for line: a source, a target and their factors."""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sockeye_like.config.text import CorpusOptions
from sockeye_like.core.errors import UserError
from sockeye_like.data.lines import is_blank, read_lines, split_tokens

#: The lines of the source, the target, the source's factors and the target's
Row = tuple[str, ...]


@dataclass(frozen=True)
class Fingerprint:
    lines: int
    digest: str

    def __str__(self) -> str:
        return f"{self.lines} lines with digest {self.digest}"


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

    @property
    def name(self) -> str:
        return " and ".join(filter(None, (self.source, self.target)))

    @property
    def paths(self) -> list[str]:
        return list(filter(None, (self.source, self.target, *self.source_factors, *self.target_factors)))

    def rows(self) -> Iterator[Row]:
        rows = self._aligned()
        if not (self.source and self.target):
            rows = ((row[0], "", *row[1:]) if self.source else ("", *row) for row in rows)
        if self.tag_side:
            return (with_tag_on_target(row[0], row[1], self.tag_side) for row in rows)
        return self._with_factors_checked(rows) if self.source_factors or self.target_factors else rows

    def is_whole(self, row: Row) -> bool:
        return not (is_blank(row[1]) or (self.source and is_blank(row[0])))

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """Reads and checks all of it. How the text was saved makes no difference."""
        for path in self.paths:
            if os.path.exists(path) and not os.path.isfile(path):
                raise UserError(f"{path} is read more than once, so it must be a file, not a pipe. It may be .gz.")
        digest, lines = hashlib.sha256(), 0
        for number, row in enumerate(self.rows(), 1):
            if self.is_whole(row):
                digest.update(("\n".join(map(str.strip, row)) + "\n").encode())
                lines = number
        if not lines:
            raise UserError(
                f"{self.name} {'hold no line with text on both sides' if self.source else 'holds no text'}."
            )
        return Fingerprint(lines, digest.hexdigest()[:16])

    def _aligned(self) -> Iterator[Row]:
        """Blank lines at the end of one file are no reason to refuse it."""
        readers = [read_lines(path, self.encoding) for path in self.paths]
        for done, row in enumerate(itertools.zip_longest(*readers)):
            if None in row:
                self._check_surplus(done, row, readers)
                return
            yield row

    def _check_surplus(self, done: int, heads: Sequence[str | None], tails: Sequence[Iterator[str]]) -> None:
        counts, all_blank = [done] * len(heads), True
        for file, (head, tail) in enumerate(zip(heads, tails, strict=True)):
            for line in () if head is None else itertools.chain([head], tail):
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


def training_texts(options: CorpusOptions) -> list[ParallelText]:
    shared = options.encoding, *options.factors.files, options.language_tag
    return [
        ParallelText(source, target, *shared)
        for source, target in itertools.zip_longest(options.source, options.target, fillvalue="")
    ]


def fingerprint_of(texts: Sequence[ParallelText]) -> str:
    return ", ".join(str(text.fingerprint) for text in texts)


def split_tag(line: str) -> tuple[str, str]:
    tag, rest = (*line.split(maxsplit=1), "", "")[:2]
    return tag, rest


def with_tag_on_target(source: str, target: str, tag_side: str) -> tuple[str, str]:
    """A line that holds nothing but its tag is blank."""
    if tag_side == "source":
        tag, source = split_tag(source)
    else:
        tag, target = split_tag(target)
    return source, "" if is_blank(target) else f"{tag} {target}"
