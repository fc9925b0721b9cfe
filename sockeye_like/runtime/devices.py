"""Choosing the device, and setting torch up for it for the length of a command."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from sockeye_like.config.runtime import DeviceOptions
from sockeye_like.core.errors import UserError
from sockeye_like.runtime import cuda
from sockeye_like.runtime.compat import cpu_has


def choose_device(options: DeviceOptions, local_rank: int = 0) -> torch.device:
    gpus = [] if options.use_cpu else cuda.gpus()
    if not gpus:
        if options.device_id and not options.use_cpu:
            raise UserError(f"--device-id {options.device_id} asks for a GPU, but torch finds none. Leave it out.")
        return torch.device("cpu")
    index = options.device_id + local_rank
    if index >= len(gpus):
        raise UserError(
            f"GPU {index} is needed, but this machine shows only {len(gpus)}. "
            "Lower --device-id or torchrun's --nproc_per_node, or add --use-cpu."
        )
    return gpus[index]


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. oneDNN also claims it on CPUs that only emulate it."""
    return cuda.has_bfloat16(device) if cuda.is_gpu(device) else cpu_has("avx512_bf16")


@contextmanager
def using_device(device: torch.device, tf32: bool, threads: int | None) -> Iterator[None]:
    with ExitStack() as undo:
        if threads:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        undo.enter_context(cuda.using(device, tf32))
        yield
