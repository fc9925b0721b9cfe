"""Which rows of the training text are trained on, which are held out for validation, and which are dropped."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.errors import UserError
from sockeye_like.data.prepared_folder import DROPPED_NAME
from sockeye_like.data.text.encoding import row_chunks
from sockeye_like.data.text.inspection import ANY_FAULT, FAULTS, Findings, Mark, input_keys, row_hashes
from sockeye_like.data.text.parallel_text import ParallelText, Row
from sockeye_like.storage.files import replacing
from sockeye_like.tokenizers.options import SIDES


class Selection:
    def __init__(self, findings: Sequence[Findings], clean: bool, validation_size: int) -> None:
        self._findings, self._clean = findings, clean
        self._left_out = np.uint8(Mark.HELD_OUT | (ANY_FAULT if clean else 0))
        self._held_out = _hold_out(findings, validation_size, clean) if validation_size else []
        for number, found in enumerate(findings):
            if not np.any(self._is_kept(number) & (found.marks != Mark.BLANK)):
                raise UserError("\n".join([f"Nothing of {found.text.name} is left.", *found.describe(clean)[0]]))

    def rows(self, number: int) -> Iterator[Row]:
        """The rows to train on, of the text with that number."""
        return _rows_where(self._findings[number], self._is_kept(number))

    def lines(self, number: int) -> NDArray[np.int64]:
        """The line numbers of `rows`, which run on through all the texts."""
        before = sum(int(found.lines[-1]) for found in self._findings[:number])
        return self._findings[number].lines[self._is_kept(number)] + before

    @property
    def size(self) -> int:
        """How many rows of all the texts are selected, not counting blank ones at the end of a text."""
        return sum(found.text.fingerprint.lines - found.count(int(self._left_out)) for found in self._findings)

    def held_out_files(self) -> dict[str, bytes]:
        text = self._findings[0].text
        names = _held_out_names([len(text.source_factors), len(text.target_factors)])
        columns = zip(names, zip(*self._held_out, strict=True), strict=False)
        return {name: "".join(f"{line}\n" for line in lines).encode() for name, lines in columns}

    def write_dropped(self, folder: Path) -> int:
        """Lists the rows that --clean has dropped, and returns their number."""
        if not self._clean:
            return 0
        with replacing(folder / DROPPED_NAME) as file:
            for found in self._findings:
                is_dropped = found.marks & np.uint8(ANY_FAULT) > 0
                rows = zip(
                    found.lines[is_dropped], found.marks[is_dropped], _rows_where(found, is_dropped), strict=True
                )
                for line, marks, row in rows:
                    reasons = [str(mark.name).lower().replace("_", " ") for mark in FAULTS if int(marks) & mark]
                    entry = {"file": found.text.name, "line": int(line), "reasons": reasons}
                    text = json.dumps(entry | dict(zip(SIDES, row, strict=False)), ensure_ascii=False)
                    file.write(f"{text}\n".encode(errors="replace"))
        return sum(found.count(ANY_FAULT) for found in self._findings)

    def _is_kept(self, number: int) -> NDArray[np.bool_]:
        return np.asarray(self._findings[number].marks & self._left_out == 0)


def held_out_text(folder: Path, has_source: bool, factor_counts: Sequence[int], is_tagged: bool) -> ParallelText:
    source, target, *factors = (str(folder / name) for name in _held_out_names(factor_counts))
    of_sides = factors[: factor_counts[0]], factors[factor_counts[0] :]
    return ParallelText(source if has_source else "", target, "utf-8", *of_sides, "target" if is_tagged else None)


def _held_out_names(factor_counts: Sequence[int]) -> list[str]:
    factors = [
        f"{side}.{number + 1}" for side, count in zip(SIDES, factor_counts, strict=True) for number in range(count)
    ]
    return [f"held_out.{name}" for name in (*SIDES, *factors)]


def _rows_where(found: Findings, is_wanted: NDArray[np.bool_]) -> Iterator[Row]:
    return itertools.compress(found.text.rows(), is_wanted.tobytes())


def _input_hashes(text: ParallelText) -> NDArray[np.uint64]:
    return np.concatenate([row_hashes(map(str.encode, input_keys(chunk, text))) for chunk in row_chunks(text.rows())])


def _hold_out(findings: Sequence[Findings], size: int, clean: bool) -> list[Row]:
    """Chooses the inputs with the lowest hashes, so that the order of the rows makes no difference.

    Validation is in the first text's direction. Any other row with one of those inputs leaves the training data too.
    """
    keys = [_input_hashes(found.text) for found in findings]
    direction = findings[0].text.languages
    # Without --clean, whether a wrong language is found depends on a sample and on an extra. The choice must not.
    faults = ~np.uint8(0 if clean else Mark.WRONG_LANGUAGE)
    can_serve = [(found.marks & faults == 0) & (found.text.languages == direction) for found in findings]
    candidates = np.unique(np.concatenate([hashes[serves] for hashes, serves in zip(keys, can_serve, strict=True)]))
    if 2 * size > len(candidates):
        problem = f"--validation-size {size} is more than half of the {len(candidates):,} usable examples."
        raise UserError("\n".join([problem, *(line for found in findings for line in found.describe(clean)[0])]))
    chosen: dict[int, Row] = {}
    for found, hashes, serves in zip(findings, keys, can_serve, strict=True):
        is_held = np.isin(hashes, candidates[:size])
        found.marks[is_held] |= np.uint8(Mark.HELD_OUT)
        for key, row in zip(hashes[is_held & serves].tolist(), _rows_where(found, is_held & serves), strict=True):
            chosen.setdefault(key, row)
    return [chosen[key] for key in sorted(chosen)]
