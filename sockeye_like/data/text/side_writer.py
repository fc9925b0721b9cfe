"""Writing one side of a prepared corpus as its text streams by."""

import collections
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from sockeye_like.data.prepared_folder import LENGTH_TYPE, START_TYPE
from sockeye_like.data.text.encoding import SplitLines, numbering
from sockeye_like.data.text.vocabulary import Vocabulary
from sockeye_like.runtime.files import sync

_BLOCK_TOKENS = 4_000_000


def id_type(vocabularies: Sequence[Vocabulary]) -> str:
    return "<u2" if max(map(len, vocabularies)) <= 2**16 else "<i4"


class SideWriter:
    """Writes tokens under numbers of first appearance, and swaps those for ids once the vocabularies are known."""

    def __init__(self, folder: Path, name: str, columns: int, files: ExitStack) -> None:
        """`columns` are the words and each factor."""
        files.callback((folder / f"{name}.numbers").unlink, missing_ok=True)
        self._starts, self._lengths, self._ids, self._numbers = (
            files.enter_context((folder / f"{name}.{array}").open("w+b"))
            for array in ("starts", "lengths", "ids", "numbers")
        )
        self._columns = [_Column() for _ in range(columns)]
        self._written = 0

    def add(self, columns: Sequence[SplitLines], keep: np.ndarray) -> None:
        lengths = columns[0].lengths[keep]
        numbers = [column.numbers(lines, keep) for column, lines in zip(self._columns, columns, strict=True)]
        self._numbers.write(np.stack(numbers, 1).tobytes())
        self._starts.write((self._written + np.cumsum(lengths) - lengths).astype(START_TYPE).tobytes())
        self._lengths.write(lengths.astype(LENGTH_TYPE).tobytes())
        self._written += int(lengths.sum())

    def counts(self) -> list[collections.Counter[str]]:
        return [
            collections.Counter(dict(zip(one.number_of, one.counts.tolist(), strict=False))) for one in self._columns
        ]

    def finish(self, vocabularies: Sequence[Vocabulary]) -> int:
        """Returns how many words are unknown."""
        pairs = zip(vocabularies, self._columns, strict=True)
        id_tables = [
            np.array(vocabulary.encode(column.number_of), id_type(vocabularies)) for vocabulary, column in pairs
        ]
        unknown = 0
        self._numbers.seek(0)
        while block := self._numbers.read(4 * len(id_tables) * _BLOCK_TOKENS):
            numbers = np.frombuffer(block, np.int32).reshape(-1, len(id_tables))
            ids = [id_of[own] for id_of, own in zip(id_tables, numbers.T, strict=True)]
            unknown += int((ids[0] == vocabularies[0].special.unknown).sum())
            self._ids.write(np.stack(ids, 1).tobytes())
        for file in (self._ids, self._starts, self._lengths):
            sync(file)
        return unknown


class _Column:
    def __init__(self) -> None:
        self.number_of = numbering()
        self.counts = np.zeros(0, np.int64)

    def numbers(self, lines: SplitLines, keep: np.ndarray) -> np.ndarray:
        number_of_type = np.fromiter(map(self.number_of.__getitem__, lines.types), np.int32, len(lines.types))
        if len(self.counts) < len(self.number_of):
            self.counts = np.pad(self.counts, (0, len(self.number_of)))
        # Dropped pairs count towards the vocabulary, as they do in Sockeye.
        self.counts[number_of_type] += np.bincount(lines.numbers, minlength=len(lines.types))
        return np.asarray(number_of_type[lines.kept(keep)])
