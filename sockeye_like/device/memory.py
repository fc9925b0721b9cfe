"""How much memory there is, refusing what cannot fit, and turning an allocator's failure into advice."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from sockeye_like.core.errors import RunFailed, UserError

#: What torch's plain RuntimeErrors say on a CPU and from within a trace, and its OutOfMemoryError on a GPU
_SIGNS = ("out of memory", "allocate memory", "bad_alloc")
_MEMINFO, _OWN_CGROUPS, _CGROUPS = Path("/proc/meminfo"), Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: In versions 2 and 1 of cgroups: the controller, the file with the limit, and the counts of what cannot be reclaimed
_CGROUP_FILES = (("", "memory.max", "anon|shmem"), ("memory", "memory.limit_in_bytes", "total_rss|total_shmem"))


def available_memory() -> int:
    """Bytes, within the limits of a container or a Slurm job. 0 where Linux does not tell."""
    try:
        rooms = [1024 * int(re.findall(r"MemAvailable:\s+(\d+)", _MEMINFO.read_text())[0])]
        own = _OWN_CGROUPS.read_text()
    except (OSError, IndexError):
        return 0
    for controller, limit, counts in _CGROUP_FILES:
        for name in re.findall(rf"^\d+:{controller}:/(.*)", own, re.MULTILINE):
            for group in (_CGROUPS / controller / one for one in (Path(name), *Path(name).parents)):
                # A group without a limit has no such file, or "max" in it.
                with contextlib.suppress(OSError, ValueError):
                    used = re.findall(rf"^(?:{counts}) (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
                    rooms.append(int((group / limit).read_text()) - sum(map(int, used)))
    return min(rooms)


def check_fits(needed_bytes: int, what: str, remedy: str) -> None:
    """Linux hands out more memory than it has, and then kills the process without a word."""
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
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
