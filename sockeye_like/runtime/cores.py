"""Sharing a CPU: with a container's quota, and with other busy programs.

Between two operations torch's threads spin, which is fastest on a quiet machine. On a busy one they spin away the time
that the one with work is waiting for. Using fewer threads would change a run's rounding, so they are made to sleep.
"""

import contextlib
import ctypes
import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger(__name__)

_CGROUPS = Path("/sys/fs/cgroup")
_SECONDS_A_LOOK, _SECONDS_OF_CALM = 0.5, 30.0
#: Threads that are ready to run and have no core, on average
_SHORTAGE = 0.25


def cores_of_quota() -> int | None:
    """As a container sees its own, in either version of cgroups."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUPS / name).read_text() for name in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


@contextlib.contextmanager
def yielding_to_other_programs(threads: int) -> Iterator[None]:
    """It does nothing if the user has chosen how OpenMP waits, or where Linux does not tell who waits for a core."""
    if threads == 1 or {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys() or not _seconds_without_a_core():
        yield
        return
    ended = threading.Event()
    watcher = threading.Thread(target=_watch, args=(threads, ended), name="cores", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _watch(threads: int, ended: threading.Event) -> None:
    with contextlib.ExitStack() as sleeping:
        before, short_at, has_told = (time.monotonic(), _seconds_without_a_core()), None, False
        while not ended.wait(_SECONDS_A_LOOK):
            now = time.monotonic(), _seconds_without_a_core()
            lacking, before = (now[1] - before[1]) / (now[0] - before[0]), now
            if lacking > _SHORTAGE:
                if short_at is None:
                    sleeping.enter_context(_sleeping_between_operations())
                short_at = now[0]
                if not has_told:
                    has_told = True
                    message = "Short of cores: other programs or a CPU quota keep %.1f of the %d threads waiting."
                    logger.info(f"{message} They now sleep when idle. Fewer --threads may be faster.", lacking, threads)
            elif short_at is not None and now[0] - short_at > _SECONDS_OF_CALM:
                sleeping.close()
                short_at = None


def _seconds_without_a_core() -> float:
    """Of this process's threads so far."""
    total = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError, IndexError):
            total += int(path.read_bytes().split()[1])
    return total / 1e9


@contextlib.contextmanager
def _sleeping_between_operations() -> Iterator[None]:
    """GNU OpenMP hardly spins while it has more threads than there are cores. An idle team makes it so.

    Its wait policy cannot change in any other way once it is loaded. A team lasts as long as the thread that made it.
    """
    library, ended = ctypes.CDLL(None), threading.Event()

    def keep_a_team() -> None:
        if hasattr(library, "GOMP_parallel"):
            library.GOMP_parallel(library.free, None, len(os.sched_getaffinity(0)) + 1, 0)
        ended.wait()

    threading.Thread(target=keep_a_team, name="idle team", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
