"""One entry of a manifest."""

from dataclasses import dataclass

from sockeye_like.core.errors import UserError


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
    #: Of its manifest
    line: int = 0
    #: Set where `path` holds features, not audio
    matrix: MatrixPlace | None = None
