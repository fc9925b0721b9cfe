"""The data report: finding the pairs of a training text that would do harm."""

import collections
import enum
import functools
import hashlib
import itertools
import math
import operator
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.extras import install_command
from sockeye_like.core.languages import is_language, plain_code, unspaced_characters
from sockeye_like.data.alignment import check_alignment
from sockeye_like.data.disk_array import DiskArray, repeats
from sockeye_like.data.text.encoding import in_processes, row_chunks
from sockeye_like.data.text.language_id import (
    can_identify_languages,
    free_identifier,
    have_wrong_language,
    main_language,
)
from sockeye_like.data.text.misalignment import AlignmentJudge
from sockeye_like.data.text.parallel_text import ParallelText, Row
from sockeye_like.storage.lines import LINES_NAMED, describe_lines, in_chunks
from sockeye_like.tokenizers.markup import parse
from sockeye_like.tokenizers.options import SIDES
from sockeye_like.tokenizers.prompts import MESSAGES, PREVIOUS
from sockeye_like.tokenizers.sentences import may_be_paragraph
from sockeye_like.tokenizers.spans import blanked
from sockeye_like.tokenizers.tokenizer import split_tag

_ROWS_SAMPLED, _ROWS_FOR_MAIN_LANGUAGE = 2000, 200
#: A ratio is outlying where it is this many robust standard deviations from the median, and off by this factor too.
_DEVIATIONS, _LEAST_FACTOR = 4.5, 1.5
#: Added to both lengths, since short lines vary most
_SPARE_CHARACTERS = 10
_LEAST_PAIRS_FOR_RATIOS = 30
_WORDS_OF_A_NAME = 2
#: The word alignment learns from pairs that are spread over the text, up to so many links between their words.
_PAIRS_TO_ALIGN, _MOST_LINKS = 30_000, 5_000_000
_PARAGRAPH_SHARE, _WARNING_SHARE = 0.25, 0.05


class Mark(enum.IntFlag):
    DUPLICATE = enum.auto()
    COPY = enum.auto()
    LENGTH_RATIO = enum.auto()
    WRONG_LANGUAGE = enum.auto()
    IN_VALIDATION = enum.auto()
    UNKNOWN_CHARACTER = enum.auto()
    BLANK = enum.auto()
    HELD_OUT = enum.auto()
    MISALIGNED = enum.auto()


MARK_TYPE = np.uint16
#: It rises when --clean would drop other pairs. A resumed run keeps the rules that it began with.
CLEANING_RULES = 2


FAULTS = {
    Mark.DUPLICATE: "repeating an earlier one",
    Mark.COPY: "with a copy of the source as the target",
    Mark.LENGTH_RATIO: "with an outlying length ratio",
    Mark.WRONG_LANGUAGE: "in the wrong language",
    Mark.MISALIGNED: "whose target does not seem to translate their source",
    Mark.IN_VALIDATION: "also in the validation data",
    Mark.UNKNOWN_CHARACTER: "with unknown characters",
}

ANY_FAULT = sum(FAULTS)

#: For each side, whether the tokenizer lacks a character
Lacks = Sequence[Callable[[str], bool]]


@dataclass
class Findings:
    """What the data report has found in one text."""

    text: ParallelText
    #: The `Mark` flags and the line number of each row
    marks: DiskArray
    lines: DiskArray
    #: Text to add to the report's line about a fault
    details: dict[Mark, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    has_paragraphs: bool = False

    def count(self, mark: int) -> int:
        return sum(int(np.count_nonzero(self.marks[span] & MARK_TYPE(mark))) for span in self.marks.spans())

    def mark(self, rows_in: Callable[[slice], NDArray[np.bool_]], mark: Mark) -> None:
        """`rows_in` is asked for each block of rows in turn."""
        for span in self.marks.spans():
            self.marks[span] |= rows_in(span) * MARK_TYPE(mark)

    def marked(self, mark: int) -> Iterator[tuple[int, int]]:
        """The line and the flags of each row that has any of these."""
        for span in self.marks.spans():
            rows = np.flatnonzero((marks := self.marks[span]) & MARK_TYPE(mark))
            yield from zip(map(int, self.lines[span][rows]), map(int, marks[rows]), strict=True)

    def describe(self, is_cleaned: bool) -> tuple[list[str], list[str]]:
        """Returns the lines of the report, and the warnings."""
        faulty, total = self.count(ANY_FAULT), len(self.marks) - self.count(Mark.BLANK)
        verdict = f"{faulty:,} of {total:,} {'pairs' if self.text.source else 'lines'} have a fault"
        report = [f"Data report on {self.text.name}: {verdict if faulty else 'no faults found'}"]
        for mark, reason in FAULTS.items():
            if count := self.count(mark):
                first = [line for line, _ in itertools.islice(self.marked(mark), LINES_NAMED)]
                report.append(f"  {describe_lines(count, reason, first)}{self.details.get(mark, '')}")
        warnings = list(self.warnings)
        if faulty > _WARNING_SHARE * total and not is_cleaned:
            warnings.append(f"{self.text.name}: {verdict}, as the data report shows. --clean drops them.")
        return report + [f"  {note}" for note in self.notes], warnings


def inspect(
    texts: Sequence[ParallelText],
    validation: ParallelText | None,
    lacks: Lacks,
    is_thorough: bool,
    scratch: Path,
    processes: int,
    rules: int,
) -> list[Findings]:
    """Unless `is_thorough`, only a sample's languages and words are checked. Each row's marks go to `scratch`."""
    known = set(input_keys(list(validation.rows()), validation)) - {""} if validation else set()
    scans = [_Scan(text, known, lacks, is_thorough, scratch, rules) for text in texts]
    repeated = repeats([scan.hashes for scan in scans])
    findings = [scan.finish(is_repeat, processes) for scan, is_repeat in zip(scans, repeated, strict=True)]
    free_identifier()
    return findings


def input_keys(rows: Sequence[Row], text: ParallelText) -> list[str]:
    """What the model is given in each row, without regard to case, spaces and Unicode form."""
    return _squeezed(row[0 if text.source else 1] for row in rows).casefold().split("\n")


def row_hashes(keys: Iterable[bytes]) -> NDArray[np.uint64]:
    """They decide which rows are held out, so a resume depends on them."""
    return np.frombuffer(b"".join([hashlib.blake2s(key, digest_size=8).digest() for key in keys]), "<u8")


class _Scan:
    """One pass over a text. Each step works on a whole chunk, since a corpus has millions of rows."""

    def __init__(
        self, text: ParallelText, validation: set[str], lacks: Lacks, is_thorough: bool, scratch: Path, rules: int
    ) -> None:
        self._has_first_rules = rules == 1
        self._text, self._validation, self._is_thorough = text, validation, is_thorough
        self.found = Findings(text, DiskArray(MARK_TYPE, scratch), DiskArray(np.int64, scratch))
        self.hashes, self._groups = DiskArray(np.uint64, scratch), DiskArray(np.uint16, scratch)
        self._source_hashes = DiskArray(np.uint64, scratch)
        self._lengths = DiskArray(np.uint16, scratch), DiskArray(np.uint16, scratch)
        self._characters = list(map(_Characters, lacks))
        self._leaked: set[str] = set()
        self._tags: dict[str, int] = {}
        self._stride = math.ceil(text.fingerprint.lines / _ROWS_SAMPLED)
        self._sample: list[Row] = []
        lines: list[int] = []
        arrays = self.found.marks, self.hashes, self._source_hashes, self._groups, *self._lengths
        for chunk in row_chunks(text.rows(lines.append)):
            done = len(self.hashes)
            for array, values in zip(arrays, self._of_chunk(chunk), strict=True):
                array.append(values)
            self.found.lines.append(np.array(lines) if text.corpus else done + 1 + np.arange(len(chunk)))
            self._sample += chunk[-done % self._stride :: self._stride]
            lines.clear()

    def finish(self, is_repeat: DiskArray, processes: int) -> Findings:
        found = self.found
        found.mark(is_repeat.__getitem__, Mark.DUPLICATE)
        # An answer may have any length and any language.
        if MESSAGES not in self._text.fields:
            if self._text.source:
                self._check_alignment()
                self._check_ratios()
            self._check_languages(processes)
            if self._text.source and not self._has_first_rules:
                self._check_words(processes)
        for span in found.marks.spans():
            # A blank row has no fault.
            marks = found.marks[span]
            found.marks[span] = np.where(marks & MARK_TYPE(Mark.BLANK), MARK_TYPE(Mark.BLANK), marks)
        if self._text.source:
            self._note_other_translations()
        share = f"{len(self._leaked):,} of its {len(self._validation):,} different lines"
        found.details[Mark.IN_VALIDATION] = f": {share}"
        if len(self._leaked) > _WARNING_SHARE * len(self._validation) and not self._is_thorough:
            found.warnings.append(f"Validation scores will be too good: {share} are in {self._text.name}.")
        unknown = list(dict.fromkeys(sign for side in self._characters for sign in side.unknown))
        found.details[Mark.UNKNOWN_CHARACTER] = f", such as {', '.join(map(repr, unknown[:8]))}"
        paragraphs = sum(may_be_paragraph(row[0]) for row in self._sample)
        found.has_paragraphs = paragraphs > _PARAGRAPH_SHARE * len(self._sample)
        return found

    def _of_chunk(self, chunk: list[Row]) -> tuple[np.ndarray, ...]:
        sides = [_squeezed(map(operator.itemgetter(side), chunk)) for side in (0, 1)]
        # A pair with another context or another rejected translation is no duplicate.
        others = [place for place, name in enumerate(self._text.fields, 2) if name != PREVIOUS]
        columns = [*sides, *(_squeezed(map(operator.itemgetter(place), chunk)) for place in others)]
        whole = row_hashes(map(b" ".join, zip(*(column.encode().split(b"\n") for column in columns), strict=True)))
        marks, groups = np.zeros(len(chunk), MARK_TYPE), np.zeros(len(chunk), np.uint16)
        if self._text.tag_side:
            tags, untagged = zip(*(split_tag(row[1]) for row in chunk), strict=True)
            sides[1] = _squeezed(untagged)
            groups[:] = [self._tags.setdefault(tag, len(self._tags) % 2**16) for tag in tags]
        sources, targets = (side.casefold().split("\n") for side in sides)
        lengths = [np.fromiter(map(len, side), np.float32, len(chunk)) for side in (sources, targets)]
        _mark(marks, (lengths[1] == 0) | ((lengths[0] == 0) & bool(self._text.source)), Mark.BLANK)
        same = itertools.compress(itertools.count(), map(operator.eq, sources, targets))
        _mark(marks, [row for row in same if self._has_first_rules or _needs_translating(chunk[row][0])], Mark.COPY)
        inputs = sources if self._text.source else targets
        if leaked := self._validation.intersection(inputs):
            self._leaked |= leaked
            _mark(marks, [row for row, key in enumerate(inputs) if key in leaked], Mark.IN_VALIDATION)
        for side, characters in zip(sides, self._characters, strict=True):
            _mark(marks, characters.lines_with_unknown(side), Mark.UNKNOWN_CHARACTER)
        # Only equality counts here, so Python's quick hash will do. A source may have a target for each tag.
        of_sources = np.fromiter(map(hash, sources), np.int64, len(chunk)).view(np.uint64) + groups
        return marks, whole, of_sources, groups, *(side.clip(max=2**16 - 1) for side in lengths)

    def _note_other_translations(self) -> None:
        """A memory often has an old and a new one. Both may be right, so neither is a fault."""
        found, (is_repeat,), count, first = self.found, repeats([self._source_hashes]), 0, list[int]()
        for span in found.marks.spans():
            is_new_pair = found.marks[span] & MARK_TYPE(Mark.DUPLICATE | Mark.BLANK) == 0
            lines = found.lines[span][is_repeat[span] & is_new_pair]
            count, first = count + len(lines), [*first, *lines[:LINES_NAMED].tolist()][:LINES_NAMED]
        if count:
            found.notes.append(
                f"{describe_lines(count, 'with another translation of an earlier source', first)}. Both stay."
            )

    def _check_alignment(self) -> None:
        found = self.found
        found.warnings += check_alignment(
            self._text.name, *self._lengths, lambda row: f"line {found.lines[row : row + 1][0]:,}", SIDES
        )

    def _check_ratios(self) -> None:
        """Lengths have few distinct ratios, so counting those gives exact medians."""
        found, counts = self.found, collections.defaultdict[int, collections.Counter[float]](collections.Counter)

        def ratios_in(span: slice) -> NDArray[np.float32]:
            source, target = (side[span] + np.float32(_SPARE_CHARACTERS) for side in self._lengths)
            return np.asarray(np.log(target / source))

        for span in found.marks.spans():
            is_usual = found.marks[span] == 0
            ratios, groups = ratios_in(span)[is_usual], self._groups[span][is_usual]
            for group in np.unique(groups).tolist():
                values, times = np.unique(ratios[groups == group], return_counts=True)
                counts[group].update(dict(zip(values.tolist(), times.tolist(), strict=True)))
        medians, limits = np.zeros(2**16, np.float32), np.full(2**16, np.inf, np.float32)
        for group, counted in counts.items():
            if counted.total() >= _LEAST_PAIRS_FOR_RATIOS:
                values, times = np.array(list(counted), np.float32), np.array(list(counted.values()))
                medians[group] = _median(values, times)
                # For a normal distribution, this multiple of the median deviation is the standard deviation.
                deviation = _median(abs(values - medians[group]), times)
                limits[group] = max(float(_DEVIATIONS * 1.4826 * deviation), math.log(_LEAST_FACTOR))
        found.mark(
            lambda span: abs(ratios_in(span) - medians[self._groups[span]]) > limits[self._groups[span]],
            Mark.LENGTH_RATIO,
        )

    def _check_languages(self, processes: int) -> None:
        found, text = self.found, self._text
        if not can_identify_languages():
            found.notes.append(f"Languages are checked only with the extra data: {install_command('data')}")
            return
        # Tags mean that one file has several languages.
        languages = [None if text.tag_side else self._language_of(side) for side in (0, 1)]
        if not any(languages):
            return
        check = functools.partial(have_wrong_language, languages)
        details = self._check_rows(check, Mark.WRONG_LANGUAGE, Mark.COPY, processes)
        found.details[Mark.WRONG_LANGUAGE] = f", not {' to '.join(filter(None, languages))}{details}"

    def _check_words(self, processes: int) -> None:
        rows = self._sample
        if self._is_thorough:
            rows = list(itertools.islice(self._text.rows(), 0, None, math.ceil(len(self.hashes) / _PAIRS_TO_ALIGN)))
        if (judge := AlignmentJudge(rows, _MOST_LINKS)).limit is not None:
            self.found.details[Mark.MISALIGNED] = self._check_rows(
                judge.are_misaligned, Mark.MISALIGNED, ANY_FAULT, processes
            )
        elif self._is_thorough:
            self.found.notes.append(
                "Misaligned pairs are not looked for: the text is too small or too free to tell them."
            )

    def _check_rows(self, check: Callable[[list[Row]], list[bool]], mark: Mark, unless: int, processes: int) -> str:
        """Marks the rows that fail a slow check, unless they have other marks. Returns what to say of a sample."""
        found, stride = self.found, 1 if self._is_thorough else self._stride
        rows = self._sample if stride == self._stride else self._text.rows()
        size = _ROWS_SAMPLED if mark is Mark.WRONG_LANGUAGE else _PAIRS_TO_ALIGN
        each = itertools.chain.from_iterable(
            in_processes(check, in_chunks(iter(rows), size), processes if self._is_thorough else 1)
        )

        def are_wrong(span: slice) -> NDArray[np.bool_]:
            is_wrong = np.zeros(span.stop - span.start, bool)
            checked = is_wrong[-span.start % stride :: stride]
            checked[:] = np.fromiter(each, bool, len(checked))
            return np.asarray(is_wrong & (found.marks[span] & MARK_TYPE(unless) == 0))

        found.mark(are_wrong, mark)
        return f". Only 1 in {stride} was checked, so expect about {found.count(mark) * stride:,}" * (stride > 1)

    def _language_of(self, side: int) -> str | None:
        """A side's main language. None if that is not the stated one, since either of the two may be wrong."""
        sample, stated = self._sample[:: len(self._sample) // _ROWS_FOR_MAIN_LANGUAGE + 1], self._text.languages[side]
        language = main_language([row[side] for row in sample])
        if not (language and stated) or plain_code(language) == plain_code(stated):
            return language
        name = ("source", "target")[side]
        line = f"The {name} of {self._text.name} looks like {language}, but --{name}-lang is {stated}."
        (self.found.warnings if is_language(stated) else self.found.notes).append(line)
        return None


class _Characters:
    """Judges each character of one side once."""

    def __init__(self, lacks: Callable[[str], bool]) -> None:
        self._lacks, self._is_new = lacks, np.ones(sys.maxunicode + 1, bool)
        self.unknown: list[str] = []

    def lines_with_unknown(self, text: str) -> list[int]:
        codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        codes = np.unique(codes[self._is_new.take(codes)])
        self._is_new[codes] = False
        for new in map(chr, codes.tolist()):
            # The replacement character, control characters and those for private use are no text in any language.
            if not new.isspace() and (new == "\ufffd" or unicodedata.category(new) in ("Cc", "Co") or self._lacks(new)):
                self.unknown.append(new)
        if not self.unknown or not (pattern := re.compile(f"[{re.escape(''.join(self.unknown))}]")).search(text):
            return []
        return [row for row, line in enumerate(text.split("\n")) if pattern.search(line)]


def _needs_translating(source: str) -> bool:
    """A name, a number or code may be its own translation."""
    prose = blanked(source, parse(source), lambda _: " ")
    words = [word for word in prose.split() if any(map(str.isalpha, word))]
    return len(words) + unspaced_characters(prose) / 2 > _WORDS_OF_A_NAME


def _squeezed(lines: Iterable[str]) -> str:
    """The lines as one text, in one Unicode form and without spaces."""
    text = unicodedata.normalize("NFC", "\n".join(lines))
    for space in " \t\r\xa0\u202f\u3000":
        text = text.replace(space, "")
    return text


def _mark(marks: NDArray[MARK_TYPE], rows: Sequence[int] | NDArray[np.bool_], mark: Mark) -> None:
    marks[rows] |= MARK_TYPE(mark)


def _median(values: NDArray[np.float32], times: NDArray[np.int64]) -> np.float32:
    order, total = np.argsort(values), times.sum()
    middle = np.cumsum(times[order]).searchsorted([(total - 1) // 2, total // 2], "right")
    return np.float32(values[order[middle]].mean())
