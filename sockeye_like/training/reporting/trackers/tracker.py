"""`Tracker`: all that a run knows of the places that its metrics go to."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

Status = Literal["finished", "interrupted", "failed"]


class Tracker(Protocol):
    """Each launch of a run starts it, logs to it and ends it. Only rank zero has any."""

    def start(self, settings: Mapping[str, Any], update: int) -> None:
        """`update` is where this launch begins. A killed launch may have logged later ones."""

    def log(self, scalars: Mapping[str, float], update: int, time: float) -> None:
        """`time` is in seconds since 1970."""

    def end(self, status: Status) -> None: ...


class RemoteRun(NamedTuple):
    """What a tracker of `TRACKERS` is made from. It opens that run or, if its store has none, makes one."""

    name: str
    #: From the tracker's own `id` in an earlier launch
    id: str | None


class RemoteTracker(Tracker, Protocol):
    """It runs in a process of its own, so it may be slow. After an exception, the call is repeated on a new one."""

    id: str
    #: Where a user finds the run, for the log
    place: str
