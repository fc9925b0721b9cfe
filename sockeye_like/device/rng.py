"""The random number generators of torch, Python and NumPy, and keeping a run a function of its seed.

Random numbers depend on the seed and on a batch's number in the run, never on the worker. Passes that are no part of
training, such as tracing, leave the model's buffers as they were.
"""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from sockeye_like.device import cuda


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


class HostRandomState:
    """The present state of Python's and NumPy's generators."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)


def reseed(device: torch.device, seed: int, purpose: int | str) -> None:
    derived = int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:7], "little")
    cuda.seed(device, derived)
    seed_host(derived)


@contextlib.contextmanager
def isolated_randomness(device: torch.device, deterministic: bool) -> Iterator[None]:
    """Leaves the caller's random state and choice of algorithms as they were."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(cuda.restoring_random_state([device]))
        undo.callback(HostRandomState().restore)
        if deterministic:
            undo.enter_context(cuda.repeatable_cublas())
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True)
        yield


class BufferSnapshot:
    """The values that a model's buffers have now, such as the running statistics of batch norm."""

    def __init__(self, model: nn.Module, synchronized_too: bool = True) -> None:
        self._buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in model.modules()
            if synchronized_too or not _synchronizes_buffers(module)
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def restore(self) -> None:
        for module, name, buffer, values in self._buffers:
            current = getattr(module, name)
            # A replacement of another shape is a cache that has grown, and the module relies on its new size.
            if current is not None and current.shape == values.shape:
                # Through `data`, or autograd would refuse a backward pass that has saved this buffer.
                buffer.data.copy_(values)
                if current is not buffer:
                    setattr(module, name, buffer)


@contextlib.contextmanager
def restoring_buffers(model: nn.Module, synchronized_too: bool = True) -> Iterator[None]:
    """Wraps passes that must not count in running statistics.

    Where only this worker runs such a pass, buffers that all workers update together must keep their update.
    """
    snapshot = BufferSnapshot(model, synchronized_too)
    try:
        yield
    finally:
        snapshot.restore()


def _synchronizes_buffers(module: nn.Module) -> bool:
    return isinstance(module, nn.SyncBatchNorm) or getattr(module, "synchronizes_buffers", False)
