"""Averaging gradients over the workers."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from sockeye_like.runtime.compat import ddp_without_buffer_sync
from sockeye_like.training.distributed.workers import Workers

_HOOKS: dict[str, Any] = {
    "none": default_hooks.allreduce_hook,
    "fp16": default_hooks.fp16_compress_hook,
    "bf16": default_hooks.bf16_compress_hook,
}


class Exchange:
    """Wraps a module in DDP, if there is a process group."""

    def __init__(self, module: nn.Module, workers: Workers, compression: str) -> None:
        self.module = module
        #: When this worker last handed gradients over. From there on it only waits for the others.
        self.sent_at = 0.0
        self._hook = _HOOKS[compression]
        if workers.control is not None:
            # Sending buffers would put a collective into forward passes, of which workers run different numbers.
            self.module = ddp_without_buffer_sync(module)
            self.module.register_comm_hook(None, self._send)

    @contextlib.contextmanager
    def sending(self, now: bool) -> Iterator[None]:
        """Around a forward and backward pass. Unless `now`, gradients only add up locally."""
        local = isinstance(self.module, DistributedDataParallel) and not now
        with self.module.no_sync() if local else contextlib.nullcontext():  # type: ignore[operator]
            yield

    def _send(self, group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        self.sent_at = time.perf_counter()
        future: torch.futures.Future[Tensor] = self._hook(group, bucket)
        return future
