"""Where a worker's time goes. It reads only the host's clock, and so never waits for a GPU."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from torch.profiler import record_function

PHASES = ("loading", "computing", "waiting", "validating", "saving", "other")


@dataclass(frozen=True)
class Times:
    #: The seconds of each phase
    seconds: dict[str, float]
    #: The floating-point operations of the training passes
    flops: float

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def working(self) -> float:
        return self.seconds["loading"] + self.seconds["computing"]

    @property
    def training(self) -> float:
        return self.working + self.seconds["waiting"]


class Clock:
    """Each moment belongs to one phase, the innermost."""

    def __init__(self) -> None:
        #: While this is set, a profile shows the phases
        self.is_profiled = False
        self.flops = 0.0
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._phase, self._since = "other", time.perf_counter()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._switch(name)
        try:
            with self.label(name):
                yield
        finally:
            self._switch(outer)

    def label(self, name: str) -> contextlib.AbstractContextManager[object]:
        """Names a part of a phase in a profile."""
        return record_function(name) if self.is_profiled else contextlib.nullcontext()

    def count_as_waiting(self, seconds: float) -> None:
        """For a wait within the computing, which only the device can measure."""
        self._seconds["computing"] -= seconds
        self._seconds["waiting"] += seconds

    def lap(self) -> Times:
        """Returns the times since the last lap."""
        self._switch(self._phase)
        times = Times(self._seconds, self.flops)
        self._seconds, self.flops = dict.fromkeys(PHASES, 0.0), 0.0
        return times

    def _switch(self, phase: str) -> str:
        now, before = time.perf_counter(), self._phase
        self._seconds[before] += now - self._since
        self._phase, self._since = phase, now
        return before
