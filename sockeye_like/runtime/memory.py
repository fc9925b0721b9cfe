"""Refusing what cannot fit in memory, and turning an allocator's failure into advice."""

import contextlib
import os
from collections.abc import Callable, Iterator

from sockeye_like.core.errors import RunFailed, UserError

#: What torch's plain RuntimeErrors say on a CPU and from within a trace, and its OutOfMemoryError on a GPU
_SIGNS = ("out of memory", "allocate memory", "bad_alloc")


def check_fits(needed_bytes: int, what: str, remedy: str) -> None:
    """Linux hands out more memory than it has, and then kills the process without a word."""
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed_bytes > present:
        raise UserError(
            f"{what} would take at least {needed_bytes / 2**30:,.0f} GB of memory, and this machine has "
            f"{present / 2**30:,.0f}. {remedy}"
        )


@contextlib.contextmanager
def explaining_out_of_memory(message: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in _SIGNS):
            raise RunFailed(message()) from error
        raise
