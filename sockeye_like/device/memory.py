"""How much memory there is, refusing what cannot fit, and turning an allocator's failure into advice."""

import contextlib
import math
import os
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from sockeye_like.core.errors import OutOfMemory, UserError

#: What torch's plain RuntimeErrors say on a CPU and from within a trace, and its OutOfMemoryError on a GPU
_SIGNS = ("out of memory", "allocate memory", "bad_alloc", "ALLOC_FAILED")
_PROCESS_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: In versions 2 and 1 of cgroups: the controller, the file with the limit, and the counts of what cannot be reclaimed
_CGROUP_FILES = (("", "memory.max", "anon|shmem"), ("memory", "memory.limit_in_bytes", "total_rss|total_shmem"))
#: The rest is for other threads and the kernel. Some libraries abort if even a small allocation fails.
_SHARE_BELOW_CEILING, _LEAST_ROOM = 0.9, 2**26
_SECONDS_BETWEEN_MEASURES = 1


def available_memory(sharers: int = 1, with_swap: bool = False) -> int:
    """The bytes that can still be had, within the limits of a container, a Slurm job or ulimit, which psutil ignores.

    `sharers` is how many processes of this machine will take alike.
    """
    rooms: list[int] = [psutil.virtual_memory().available + (psutil.swap_memory().free if with_swap else 0)]
    memberships = _PROCESS_CGROUPS.read_text() if os.access(_PROCESS_CGROUPS, os.R_OK) else ""
    for controller, limit, counts in _CGROUP_FILES:
        for name in re.findall(rf"^\d+:{controller}:/(.*)", memberships, re.MULTILINE):
            for group in (_CGROUPS / controller / ancestor for ancestor in (Path(name), *Path(name).parents)):
                # A group without a limit has no such file, or "max" in it.
                with contextlib.suppress(OSError, ValueError):
                    used = re.findall(rf"^(?:{counts}) (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
                    rooms.append(int((group / limit).read_text()) - sum(map(int, used)))
    size = psutil.Process().memory_info().vms
    limits = (
        (resource.getrlimit(resource.RLIMIT_AS)[0], size),
        (resource.getrlimit(resource.RLIMIT_DATA)[0], _data()),
    )
    return int(
        min([min(rooms) // sharers, *(most - taken for most, taken in limits if most != resource.RLIM_INFINITY)])
    )


def peak_memory() -> int:
    """The most resident bytes that this process has had."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 2**10)


class Gauge:
    """The host's memory in bytes, from now on."""

    def __init__(self, sharers: int) -> None:
        self._sharers, self._earlier_peak, self.peak = sharers, peak_memory(), 0

    def look(self) -> None:
        """The system's own peak cannot be reset, and so tells only once it has risen."""
        self.peak = max(self.peak, self.in_use(), peak_memory() if peak_memory() > self._earlier_peak else 0)

    def in_use(self) -> int:
        return int(psutil.Process().memory_info().rss)

    def available(self) -> int:
        return available_memory(self._sharers)


class Ceiling:
    """Makes an allocation fail that the memory cannot back. Linux would grant it, and later kill the process."""

    def __init__(self, sharers: int) -> None:
        self.sharers, self._bytes = sharers, 0
        self.expire()

    def expire(self) -> None:
        self._measured_at = -math.inf

    @contextlib.contextmanager
    def enforced(self, is_wanted: bool) -> Iterator[None]:
        found = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if not (is_wanted and sys.platform == "linux"):
            yield
            return
        if time.monotonic() - self._measured_at > _SECONDS_BETWEEN_MEASURES:
            room = _SHARE_BELOW_CEILING * available_memory(self.sharers, with_swap=True)
            self._bytes, self._measured_at = _data() + int(max(_LEAST_ROOM, room)), time.monotonic()
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (self._bytes if soft < 0 else min(soft, self._bytes), hard))
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, found)


def _data() -> int:
    """What RLIMIT_DATA counts. Only Linux tells."""
    return int(getattr(psutil.Process().memory_info(), "data", 0))


def check_fits(needed_bytes: int, what: str, remedy: str) -> None:
    """Linux hands out more memory than it has, and then kills the process without a word."""
    present = psutil.virtual_memory().total
    if needed_bytes > present:
        raise UserError(
            f"{what} would take at least {needed_bytes / 2**30:,.0f} GB of memory, and this machine has "
            f"{present / 2**30:,.0f}. {remedy}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in _SIGNS)


@contextlib.contextmanager
def explaining_out_of_memory(message: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise OutOfMemory(message()) from error
        raise
