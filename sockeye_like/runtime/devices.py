"""Choosing the device, and setting torch up for it for the length of a command."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from sockeye_like.config.runtime import DeviceOptions
from sockeye_like.core.errors import UserError
from sockeye_like.runtime import cuda
from sockeye_like.runtime.compat import cpu_has
from sockeye_like.runtime.cores import cores_of_quota, yielding_to_other_programs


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


def _unusable(fact: str, cause: str) -> UserError:
    return UserError(
        f"{fact}, but torch {torch.__version__} cannot use it: {cause}. Check it with nvidia-smi, and that this build "
        "of torch suits the GPU and its driver. To work on the CPU, add --use-cpu (in Python, use_cpu=True)."
    )


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. oneDNN also claims it on CPUs that only emulate it."""
    return cuda.has_bfloat16(device) if cuda.is_gpu(device) else cpu_has("avx512_bf16")


@contextmanager
def using_device(device: torch.device, tf32: bool, threads: int | None) -> Iterator[None]:
    with ExitStack() as undo:
        if not (threads or "OMP_NUM_THREADS" in os.environ) and (quota := cores_of_quota()):
            threads = min(quota, torch.get_num_threads())
        if threads:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        undo.enter_context(cuda.using(device, tf32))
        if not cuda.is_gpu(device):
            undo.enter_context(yielding_to_other_programs(torch.get_num_threads()))
        yield
