"""Choosing the device, and dividing the CPU's cores among torch's threads."""

import contextlib
import ctypes
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.device import cuda
from sockeye_like.device.options import DeviceOptions
from sockeye_like.device.torch_compat import cpu_has

logger = logging.getLogger(__name__)

_CGROUPS = Path("/sys/fs/cgroup")
_SECONDS_A_LOOK, _SECONDS_OF_CALM = 0.5, 30.0
#: A machine is short of cores if, on average, more threads than this are ready to run and have none.
_SHORTAGE = 0.25

Item = TypeVar("Item")
Result = TypeVar("Result")
AtEachStep = Callable[[], None]


def cores_of_quota() -> int | None:
    """The CPU quota of this process's container, in either version of cgroups."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUPS / name).read_text() for name in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """As many as this process may run on, within its container's quota."""
    cores = len(allowed_cores())
    return min(cores, cores_of_quota() or cores)


def choose_device(options: DeviceOptions, local_rank: int = 0) -> torch.device:
    if options.use_cpu:
        return torch.device("cpu")
    if not (gpus := cuda.gpus()):
        if cuda.is_gpu_present():
            raise _unusable("This machine has a GPU", cuda.why_unusable() or "it finds none")
        if options.device_id:
            raise UserError(f"--device-id {options.device_id} asks for a GPU, but torch finds none. Leave it out.")
        return torch.device("cpu")
    index = options.device_id + local_rank
    if index >= len(gpus):
        raise UserError(
            f"GPU {index} is needed, but this machine shows only {len(gpus)}. "
            "Lower --device-id or torchrun's --nproc_per_node, or add --use-cpu."
        )
    if cause := cuda.why_unusable(gpus[index]):
        raise _unusable(f"GPU {index} is there", cause)
    return gpus[index]


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has it. oneDNN also claims it on CPUs that only emulate it."""
    return cuda.has_bfloat16(device) if cuda.is_gpu(device) else cpu_has("avx512_bf16")


@contextlib.contextmanager
def using_device(device: torch.device, tf32: bool, threads: int | None) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if not (threads or "OMP_NUM_THREADS" in os.environ) and (quota := cores_of_quota()):
            threads = min(quota, torch.get_num_threads())
        if threads:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        undo.enter_context(cuda.using(device, tf32))
        if not cuda.is_gpu(device):
            undo.enter_context(_yielding_to_other_programs(torch.get_num_threads()))
        yield


def in_thread_pool(
    work: Callable[[Item, AtEachStep], Result], items: Sequence[Item], count: int, at_each_step: AtEachStep
) -> Generator[tuple[Item, Result], None, None]:
    """Works on `count` items at once, since the operations of one step are too small to be split well among cores.

    Results come as they are ready. `at_each_step` runs in the caller's thread, and may raise to end all work.
    Close the iterator if it is left early.
    """
    if count == 1:
        yield from ((item, work(item, at_each_step)) for item in items)
        return
    threads, ended = torch.get_num_threads(), threading.Event()
    events: queue.SimpleQueue[Future[Result] | None] = queue.SimpleQueue()

    def take_share() -> None:
        # A thread's first question to torch would overwrite what it has set.
        torch.get_num_threads()
        torch.set_num_threads(max(1, threads // count))

    def step() -> None:
        if ended.is_set():
            raise CancelledError
        events.put(None)

    pool = ThreadPoolExecutor(count, "search", take_share)
    try:
        pending = {pool.submit(work, item, step): item for item in items}
        for future in pending:
            future.add_done_callback(events.put)
        while pending:
            at_each_step()
            if done := events.get():
                yield pending.pop(done), done.result()
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
        # The last count that any thread has set is the default for new ones.
        torch.set_num_threads(threads)


@contextlib.contextmanager
def _yielding_to_other_programs(threads: int) -> Iterator[None]:
    """Makes torch's idle threads sleep while the machine is short of cores, where spinning would slow the busy one.

    Fewer threads would change a run's rounding. It does nothing if the user has chosen how OpenMP waits, or where
    Linux does not tell who waits for a core.
    """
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
    """How long this process's threads have waited for a core so far. psutil has no such figure."""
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


def _unusable(fact: str, cause: str) -> UserError:
    return UserError(
        f"{fact}, but torch {torch.__version__} cannot use it: {cause}. Check it with nvidia-smi, and that this build "
        "of torch suits the GPU and its driver. To work on the CPU, add --use-cpu (in Python, use_cpu=True)."
    )
