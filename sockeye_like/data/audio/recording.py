"""One entry of a manifest."""

import os
from dataclasses import dataclass

from sockeye_like.core.errors import UserError

MOST_CHANNELS = 64


class Unreadable(UserError):
    """One recording cannot be read, and others may go on."""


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

    @property
    def place(self) -> str:
        """The beginning of a message about it."""
        return f"{self.listed_in}, line {self.line}: " if self.line else ""


def located(path: str, table: str) -> str:
    """The paths of Kaldi and lhotse start from the working folder, but a corpus that was moved has them beside it."""
    beside = os.path.join(os.path.dirname(table), path)
    return path if os.path.exists(path) and not os.path.exists(beside) else beside
