"""How much memory there is, refusing what cannot fit, and turning an allocator's failure into advice."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from sockeye_like.core.errors import RunFailed, UserError

#: What torch's plain RuntimeErrors say on a CPU and from within a trace, and its OutOfMemoryError on a GPU
_SIGNS = ("out of memory", "allocate memory", "bad_alloc")
_PROCESS_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: In versions 2 and 1 of cgroups: the controller, the file with the limit, and the counts of what cannot be reclaimed
_CGROUP_FILES = (("", "memory.max", "anon|shmem"), ("memory", "memory.limit_in_bytes", "total_rss|total_shmem"))


def available_memory() -> int:
    """The bytes that can still be had, within the limits of a container or a Slurm job, which psutil does not see."""
    rooms: list[int] = [psutil.virtual_memory().available]
    memberships = _PROCESS_CGROUPS.read_text() if os.access(_PROCESS_CGROUPS, os.R_OK) else ""
    for controller, limit, counts in _CGROUP_FILES:
        for name in re.findall(rf"^\d+:{controller}:/(.*)", memberships, re.MULTILINE):
            for group in (_CGROUPS / controller / ancestor for ancestor in (Path(name), *Path(name).parents)):
                # A group without a limit has no such file, or "max" in it.
                with contextlib.suppress(OSError, ValueError):
                    used = re.findall(rf"^(?:{counts}) (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
                    rooms.append(int((group / limit).read_text()) - sum(map(int, used)))
    return min(rooms)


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
            raise RunFailed(message()) from error
        raise
