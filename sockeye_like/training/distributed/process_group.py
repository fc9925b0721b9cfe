"""Setting up the process group of the workers that torchrun started, and dividing the CPU cores among them."""

import contextlib
import os
import socket
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from sockeye_like.config.runtime import DeviceOptions
from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.runtime import cuda
from sockeye_like.runtime.devices import choose_device, using_device
from sockeye_like.runtime.logs import worker_logger
from sockeye_like.training.distributed.workers import Workers, is_lost_contact

_CONTROL_TIMEOUT = timedelta(days=30)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"]) if _is_launched() else 0


def is_restart() -> bool:
    """Whether torchrun or Slurm, and not the user, has started this command again."""
    return any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


@contextlib.contextmanager
def process_group(options: DeviceOptions, needs_torchrun: bool) -> Iterator[Workers]:
    """A process group that the caller has made is used and left in place; one made here is destroyed at the end."""
    in_a_group = dist.is_initialized() or _is_launched()
    if needs_torchrun and not in_a_group:
        raise UserError("--dist needs torchrun: torchrun --nproc_per_node 4 -m sockeye_like.train ...")
    device = choose_device(options, int(os.environ.get("LOCAL_RANK", 0)) if in_a_group else 0)
    with contextlib.ExitStack() as stack:
        workers = Workers(device)
        if in_a_group:
            if not dist.is_initialized():
                _make_default_group(device)
                stack.callback(dist.destroy_process_group)
            control = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
            stack.callback(dist.destroy_process_group, control)
            workers = Workers(device, dist.get_rank(), dist.get_world_size(), control)
        share = _share_of_cores(workers)
        stack.enter_context(using_device(device, options.tf32, options.threads or share))
        worker_logger.info(
            "Worker %d of %d is process %d on %s; device %s, threads %d.",
            *(workers.rank, workers.count, os.getpid(), socket.gethostname(), device, torch.get_num_threads()),
        )
        try:
            yield workers
        except RuntimeError as error:
            if not is_lost_contact(error):
                raise
            raise RunFailed(
                "Lost contact with another worker: it failed or was killed. Its own log tells more. "
                "The same command resumes from the last save."
            ) from error


def _is_launched() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def _make_default_group(device: torch.device) -> None:
    store, rank, count = next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
    store = dist.PrefixStore(_fresh_prefix(store, rank, count), store)
    if cuda.is_gpu(device):
        dist.init_process_group("nccl", store=store, rank=rank, world_size=count, device_id=device)
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count)


def _fresh_prefix(store: dist.Store, rank: int, count: int) -> str:
    """torchrun's store outlives a restart and a first call of train, and still holds the addresses of dead sockets.

    Restart counts differ between machines, so the primary hands a new prefix to whoever asks under a new name.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"sockeye_like/asking/{rank}", name)
        prefix: str = store.get(f"sockeye_like/answer/{name}").decode()
        store.add(f"{prefix}/joined", 1)
        return prefix
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT.total_seconds()
    while store.add(f"{name}/joined", 0) < count - 1:
        if time.monotonic() > deadline:
            raise RunFailed(f"Not all of the {count} workers have joined after {_RENDEZVOUS_TIMEOUT}.")
        for asking in (f"sockeye_like/asking/{other}" for other in range(1, count)):
            if store.check([asking]):
                store.set(f"sockeye_like/answer/{store.get(asking).decode()}", name)
        time.sleep(0.02)
    return name


def _share_of_cores(workers: Workers) -> int | None:
    """None leaves torch's own choice: for a lone worker, on a GPU, or where the user has set OMP_NUM_THREADS."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    host = socket.gethostname()
    sharers = sum(other == host and bool(used & cores) for other, used in workers.gather((host, cores)))
    # torchrun sets it to 1 when it starts several workers, however many cores that leaves idle.
    torchruns_own = "1" if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1 else None
    if sharers == 1 or workers.device.type != "cpu" or os.environ.get("OMP_NUM_THREADS") not in (None, torchruns_own):
        return None
    return max(1, len(cores) // sharers)
