"""Which rows of the training text are trained on, which are held out for validation, and which are dropped."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.errors import UserError
from sockeye_like.data.disk_array import DiskArray
from sockeye_like.data.prepared_folder import DROPPED_NAME
from sockeye_like.data.text.encoding import row_chunks
from sockeye_like.data.text.inspection import ANY_FAULT, FAULTS, MARK_TYPE, Findings, Mark, input_keys, row_hashes
from sockeye_like.data.text.parallel_text import ParallelText, Row
from sockeye_like.storage.files import replacing
from sockeye_like.tokenizers.options import SIDES


class Selection:
    def __init__(self, findings: Sequence[Findings], clean: bool, validation_size: int) -> None:
        self._findings, self._clean = findings, clean
        self._left_out = MARK_TYPE(Mark.HELD_OUT | (ANY_FAULT if clean else 0))
        self._held_out = _hold_out(findings, validation_size, clean) if validation_size else []
        for found in findings:
            if found.count(int(self._left_out) | Mark.BLANK) == len(found.marks):
                raise UserError("\n".join([f"Nothing of {found.text.name} is left.", *found.describe(clean)[0]]))

    def rows(self, number: int) -> Iterator[Row]:
        """The rows to train on, of the text with that number."""
        return _rows_where(self._findings[number], lambda marks: marks & self._left_out == 0)

    def lines(self, number: int) -> Iterator[int]:
        """The line numbers of `rows`, which run on through all the texts."""
        found, before = self._findings[number], sum(int(found.lines[-1:][0]) for found in self._findings[:number])
        blocks = (found.lines[span][found.marks[span] & self._left_out == 0] + before for span in found.marks.spans())
        return itertools.chain.from_iterable(blocks)

    @property
    def size(self) -> int:
        """How many rows of all the texts are selected, not counting blank ones at the end of a text."""
        return sum(found.text.fingerprint.lines - found.count(int(self._left_out)) for found in self._findings)

    def held_out_files(self) -> dict[str, bytes]:
        text = self._findings[0].text
        names = _held_out_names([len(text.source_factors), len(text.target_factors), len(text.fields)])
        columns = zip(names, zip(*self._held_out, strict=True), strict=False)
        return {name: "".join(f"{line}\n" for line in lines).encode() for name, lines in columns}

    def write_dropped(self, folder: Path) -> int:
        """Lists the rows that --clean has dropped, and returns their number."""
        if not self._clean:
            return 0
        with replacing(folder / DROPPED_NAME) as file:
            for found in self._findings:
                rows = _rows_where(found, lambda marks: marks & MARK_TYPE(ANY_FAULT) > 0)
                for (line, marks), row in zip(found.marked(ANY_FAULT), rows, strict=True):
                    reasons = [str(mark.name).lower().replace("_", " ") for mark in FAULTS if marks & mark]
                    entry = {"file": found.text.name, "line": line, "reasons": reasons}
                    text = json.dumps(entry | dict(zip(SIDES, row, strict=False)), ensure_ascii=False)
                    file.write(f"{text}\n".encode(errors="replace"))
        return sum(found.count(ANY_FAULT) for found in self._findings)


def held_out_text(
    folder: Path, has_source: bool, factor_counts: Sequence[int], is_tagged: bool, fields: Sequence[str]
) -> ParallelText:
    source, target, *others = (str(folder / name) for name in _held_out_names([*factor_counts, len(fields)]))
    factors = others[: factor_counts[0]], others[factor_counts[0] : sum(factor_counts)]
    files, tag_side = others[sum(factor_counts) :], "target" if is_tagged else None
    return ParallelText(source * has_source, target, "utf-8", *factors, tag_side, fields=fields, field_files=files)


def _held_out_names(counts: Sequence[int]) -> list[str]:
    """`counts` are of each side's factors, and of the fields."""
    kinds = zip((*SIDES, "field"), counts, strict=True)
    others = [f"{kind}.{number + 1}" for kind, count in kinds for number in range(count)]
    return [f"held_out.{name}" for name in (*SIDES, *others)]


def _rows_where(found: Findings, is_wanted: Callable[[NDArray[MARK_TYPE]], NDArray[np.bool_]]) -> Iterator[Row]:
    """`is_wanted` gets the marks of some rows."""
    blocks = (is_wanted(found.marks[span]).tobytes() for span in found.marks.spans())
    return itertools.compress(found.text.rows(), itertools.chain.from_iterable(blocks))


def _hashes_of(rows: Sequence[Row], text: ParallelText) -> NDArray[np.uint64]:
    return row_hashes(map(str.encode, input_keys(rows, text)))


def _are_among(hashes: DiskArray, wanted: NDArray[np.uint64], rows: slice) -> NDArray[np.bool_]:
    return np.isin(hashes[rows], wanted)


def _input_hashes(found: Findings) -> DiskArray:
    hashes = DiskArray(np.uint64, found.marks.folder)
    for chunk in row_chunks(found.text.rows()):
        hashes.append(_hashes_of(chunk, found.text))
    return hashes


def _hold_out(findings: Sequence[Findings], size: int, clean: bool) -> list[Row]:
    """Chooses the inputs with the lowest hashes, so that the order of the rows makes no difference.

    Validation is in the first text's direction. Any other row with one of those inputs leaves the training data too.
    """
    keys, direction = list(map(_input_hashes, findings)), findings[0].text.languages
    # Without --clean, whether these are found depends on a sample and on an extra. The choice must not.
    faults, lowest = ~MARK_TYPE(0 if clean else Mark.WRONG_LANGUAGE | Mark.MISALIGNED), np.zeros(0, np.uint64)
    for found, hashes in zip(findings, keys, strict=True):
        for span in hashes.spans() if found.text.languages == direction else ():
            lowest = np.union1d(lowest, hashes[span][found.marks[span] & faults == 0])[: 2 * size]
    if 2 * size > len(lowest):
        problem = f"--validation-size {size} is more than half of the {len(lowest):,} usable examples."
        raise UserError("\n".join([problem, *(line for found in findings for line in found.describe(clean)[0])]))
    chosen: dict[int, Row] = {}
    for found, hashes in zip(findings, keys, strict=True):
        found.mark(functools.partial(_are_among, hashes, lowest[:size]), Mark.HELD_OUT)
        serving = _rows_where(found, lambda marks: marks & faults == Mark.HELD_OUT)
        for rows in row_chunks(serving) if found.text.languages == direction else ():
            for key, row in zip(_hashes_of(rows, found.text).tolist(), rows, strict=True):
                chosen.setdefault(key, row)
    return [chosen[key] for key in sorted(chosen)]
