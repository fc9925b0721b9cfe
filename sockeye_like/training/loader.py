"""Loading batches, and prefetching them if there are threads for it. A batch is the same either way."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from sockeye_like.core.protocols import Batch, PlannedBatch
from sockeye_like.device import cuda

_THREADS_FOR_A_GPU = 2


class Prefetcher:
    def __init__(self, device: torch.device, threads: int | None) -> None:
        self._device = device
        if threads is None:
            # Training on a CPU leaves no idle core to load on.
            threads = _THREADS_FOR_A_GPU if cuda.is_gpu(device) else 0
        self.threads = threads
        self._pool = ThreadPoolExecutor(self.threads, "loader") if self.threads else None
        self._ahead: dict[int, Future[Batch]] = {}

    def prefetch(self, numbered: Iterable[tuple[int, PlannedBatch]]) -> None:
        for number, planned in numbered:
            if self._pool and number not in self._ahead:
                self._ahead[number] = self._pool.submit(self._load, planned)

    def on_device(self, planned: PlannedBatch, number: int | None = None) -> Batch:
        """`number` is the batch's number in the run, if it may have been prefetched."""
        ahead = None if number is None else self._ahead.pop(number, None)
        return (ahead.result() if ahead else self._load(planned)).to(self._device)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _load(self, planned: PlannedBatch) -> Batch:
        return cuda.pinned(planned.load(), self._device)
