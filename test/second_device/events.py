"""What the host has asked of the device, in order."""

import contextlib
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Recording:
    kernels: Counter = field(default_factory=Counter)
    #: Why the host had to wait for the device, and where
    waits: list = field(default_factory=list)
    #: Those after which the device was still given something to change, and so had stood idle
    early_waits: list = field(default_factory=list)
    #: Such as the number types of recurrent layers
    notes: set = field(default_factory=set)


_recordings = []
#: Kernels in all, and those that the host has waited for
launched = finished = 0
#: During a capture: the graph's kernels, as functions that run them again
captured = None


@contextlib.contextmanager
def recording():
    _recordings.append(Recording())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def launch(name, mutates):
    global launched
    launched += 1
    for recording in _recordings:
        recording.kernels[name] += 1
        if mutates:
            recording.early_waits = recording.waits.copy()


def wait(reason, times=1):
    global finished
    if captured is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing: {reason}")
    finished = launched
    for recording in _recordings:
        recording.waits += [(reason, _place_in_the_product())] * times


def note(fact):
    for recording in _recordings:
        recording.notes.add(fact)


def _place_in_the_product():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("sockeye_like."):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else None
