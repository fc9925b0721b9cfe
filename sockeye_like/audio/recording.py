"""Where a recording lies. Unlike reading its sound, this needs no extra, so that evaluate can read any manifest."""

import os
from dataclasses import dataclass

from sockeye_like.core.errors import UserError

MOST_CHANNELS = 64


class Unreadable(UserError):
    """A recording cannot be read. Work on the others may go on."""


@dataclass(frozen=True, slots=True)
class MatrixPlace:
    """Where stored features lie in a Kaldi archive, and the part of them that is meant."""

    offset: int
    rows: slice
    columns: slice


@dataclass(frozen=True, slots=True)
class Recording:
    path: str
    id: str = ""
    text: str = ""
    #: In seconds
    start: float = 0.0
    end: float | None = None
    #: Counted from 0. With None, the channels are averaged.
    channel: int | None = None
    #: The file that lists it, if one does, and the line there
    listed_in: str = ""
    line: int = 0
    #: Set where `path` holds features, not audio
    matrix: MatrixPlace | None = None
    #: The spoken language, as the corpus spells it
    language: str = ""
    #: None where the corpus has no such column
    translation: str | None = None

    @property
    def place(self) -> str:
        """The file and the line that list it, to begin a message with."""
        return f"{self.listed_in}, line {self.line}: " if self.line else ""


def located(path: str, table: str) -> str:
    """Finds a file that Kaldi or lhotse lists: beside the `table`, as in a moved corpus, or from the working folder."""
    beside = os.path.join(os.path.dirname(table), path)
    return path if os.path.exists(path) and not os.path.exists(beside) else beside
