"""Telling where the time has gone: each worker's shares and FLOP/s, a straggler, and a profiler's trace."""

import logging
import socket
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch import profiler

from sockeye_like.process.logs import worker_logger
from sockeye_like.storage.files import copy_file
from sockeye_like.storage.reports import surviving
from sockeye_like.training.clock import Clock, Times
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.reporting.trackers.group import Trackers

logger = logging.getLogger(__name__)

PROFILE_NAME = "profile.json.gz"

#: A straggler works so much longer than the others, and for long enough that it is no accident.
_STRAGGLING, _LEAST_SECONDS_BEHIND = 1.2, 0.25
#: The first updates of a launch are slow, and not what anyone wants to see.
_UPDATES_BEFORE_A_PROFILE = 2


def report_times(times: Times, workers: Workers, trackers: Trackers, update: int) -> None:
    """Every worker calls this with its own times."""
    everyone = workers.gather((socket.gethostname(), times))
    shares = ", ".join(f"{share:.0f}% {phase}" for phase, share in _percents(times).items())
    rate = f"; {_in_words(_flop_rate(times))}" if times.flops else ""
    if rate and workers.count > 1:
        rate += f" here, {_in_words(sum(_flop_rate(theirs) for _, theirs in everyone))} in all"
    logger.info("  Time: %.1f s; %s%s.", times.total, shares, rate)
    if straggler := _straggler(everyone):
        logger.warning("%s", straggler)
    for rank, (_, theirs) in enumerate(everyone):
        scalars = {f"{phase}-percent": share for phase, share in _percents(theirs).items()}
        scalars["gflops-per-second"] = _flop_rate(theirs) / 1e9
        trackers.log(scalars, update, f"time-worker-{rank}" if rank else "time")


class Profile:
    """A trace of `updates` updates, and of any checkpoint between them, for Perfetto or chrome://tracing."""

    def __init__(self, updates: int, updates_left: int | None, clock: Clock, folder: Path) -> None:
        self._updates, self._clock, self._path = updates, clock, folder / PROFILE_NAME
        spare = _UPDATES_BEFORE_A_PROFILE if updates_left is None else max(0, updates_left - updates)
        #: Negative until the trace begins
        self._done = -min(spare, _UPDATES_BEFORE_A_PROFILE)
        self._profiler: profiler.profile | None = None

    def before_update(self) -> None:
        if not self._done:
            self._profiler = profiler.profile(record_shapes=True, acc_events=True)
            self._profiler.start()
            self._clock.is_profiled = True

    def after_update(self) -> None:
        self._done += 1
        if self._done == self._updates:
            self.close()

    def close(self) -> None:
        running, self._profiler, self._clock.is_profiled = self._profiler, None, False
        if not running:
            return
        running.stop()
        with surviving(self._path), tempfile.TemporaryDirectory() as folder:
            running.export_chrome_trace(str(trace := Path(folder, PROFILE_NAME)))
            copy_file(trace, self._path)
            worker_logger.info("The profile of %d updates is in %s.", self._done, self._path)


def _percents(times: Times) -> dict[str, float]:
    return {phase: 100 * max(0.0, seconds) / times.total for phase, seconds in times.seconds.items()}


def _flop_rate(times: Times) -> float:
    """The operations a second during the updates, with their loading and waiting."""
    return times.flops / times.training if times.flops else 0.0


def _in_words(rate: float) -> str:
    return f"{rate / 1e12:,.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:.3g} GFLOP/s"


def _straggler(everyone: Sequence[tuple[str, Times]]) -> str | None:
    """A worker that had more to do, as where the others were short of batches, is no straggler."""
    if len(everyone) == 1:
        return None
    rank = max(range(len(everyone)), key=lambda rank: everyone[rank][1].working)
    (host, slow), others = everyone[rank], [times for index, (_, times) in enumerate(everyone) if index != rank]
    usual, usual_flops = (statistics.median(getattr(times, name) for times in others) for name in ("working", "flops"))
    if slow.flops and not usual_flops:
        return None
    expected = usual * max(1, slow.flops / usual_flops) if usual_flops else usual
    if slow.working < max(_STRAGGLING * expected, expected + _LEAST_SECONDS_BEHIND):
        return None
    behind = {
        phase: slow.seconds[phase] - statistics.median(times.seconds[phase] for times in others)
        for phase in ("loading", "computing")
    }
    return (
        f"Worker {rank} on {host} is a straggler: it has worked {slow.working:.1f} s where the others took "
        f"{usual:.1f} s, and lost most in {max(behind, key=behind.__getitem__)}."
    )
