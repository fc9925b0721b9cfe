"""What a command does to its whole process, which the library never does: exit, signals, the allocator."""

import contextlib
import ctypes
import gc
import os
import platform
import signal
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from sockeye_like.config.kinds import assigned_values
from sockeye_like.core.errors import Interrupted, RunFailed, UserError, shown_as_text
from sockeye_like.process.torchrun import launch_folder

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4

#: Beside Ctrl-C, these ask a run to save and stop.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR2, signal.SIGXCPU)
_ALWAYS_HANDLED = (signal.SIGTERM, signal.SIGUSR1)


def stop_signals() -> list[signal.Signals]:
    """SIGTERM and SIGUSR1, and each other stop signal unless it is ignored, as by nohup, or the caller handles it."""
    unclaimed = signal.SIG_DFL, _interrupt
    return [number for number in STOP_SIGNALS if number in _ALWAYS_HANDLED or signal.getsignal(number) in unclaimed]


def run_command(command: Callable[[list[str]], object], words: Sequence[str] | None) -> NoReturn:
    _handle_stop_signals(_interrupt)
    # Importing torch would set off several full collections, which find nothing and take half a second.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    try:
        try:
            command(list(sys.argv[1:] if words is None else words))
            sys.stdout.flush()
        finally:
            # torchrun signals the other workers as soon as one has gone, which must not change how they end.
            ignore_stop_signals()
    except UserError as error:
        _exit(2, f"Error: {error}")
    except PermissionError as error:
        if not error.filename:
            raise
        _exit(2, f"Error: Cannot access {error.filename}: {error.strerror}.")
    except RunFailed as error:
        _exit(1, f"Error: {error}")
    except Interrupted as stop:
        _exit(128 + stop.signal_number, stop.advice and str(stop))
    except KeyboardInterrupt:
        _exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _exit(128 + signal.SIGPIPE)
    _exit(0)


def ignore_stop_signals() -> None:
    """Lets a command that is ending end as it has decided. Ctrl-C still cuts that short."""
    _handle_stop_signals(signal.SIG_IGN)


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the system, and the next step faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # Fast bins pin the scraps that alignment leaves beside a tensor, so that its place never fits the next one.
        mallopt(_M_MXFAST, 0)


def release_freed_memory() -> None:
    """Call it before making large tensors of new sizes, which rarely fit the holes in glibc's heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def use_huge_pages() -> None:
    """Call it before importing torch, which then also aligns tensors to pages and breaks the heap up less."""
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def limit_kernel_caches() -> None:
    """Call it before the first product. oneDNN and torch each keep kernels for 1,024 shapes, which rarely recur.

    As kernels come and go among the tensors, they break the heap up, so that it grows and allocating slows down.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


@contextlib.contextmanager
def environment(assignments: str | None) -> Iterator[None]:
    """Sets ``NAME=VALUE,...`` for a while."""
    values = assigned_values(assignments) if assignments else {}
    found = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in found.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _handle_stop_signals(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in stop_signals():
        signal.signal(number, handler)


def _interrupt(number: int, _: object) -> NoReturn:
    raise Interrupted(number)


def _exit(status: int, message: str = "") -> NoReturn:
    if message:
        with contextlib.suppress(OSError):
            _print_once(shown_as_text(message))
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            # The terminal is gone. Python would try again at exit, and then change the status to 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def _print_once(message: str) -> None:
    """Under torchrun, the workers of one machine note what they print in the folder that it made for them."""
    if not ((shared := launch_folder()) and shared.is_dir()):
        print(message, file=sys.stderr)
        return
    try:
        (shared / f"printed.{zlib.crc32(ascii(message).encode()):08x}").touch(exist_ok=False)
    except FileExistsError:
        return
    except OSError:
        # Such as a full disk. Twice is better than never.
        pass
    print(f"\n{message}\n", file=sys.stderr, flush=True)
