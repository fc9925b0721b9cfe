"""Writing a large checkpoint in another thread, from a copy, while training goes on."""

import copy
import logging
import socket
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from sockeye_like.device import cuda
from sockeye_like.device.memory import available_memory
from sockeye_like.device.torch_compat import bytes_of, tensors_in
from sockeye_like.process.lifecycle import release_freed_memory
from sockeye_like.training.distributed.workers import Workers

logger = logging.getLogger(__name__)

#: A smaller state is written in a second or two.
LARGE_BYTES = 2**30
#: The copy's share of the available memory. Training needs room to grow, and being killed costs more than waiting.
_LARGEST_SHARE = 1 / 3

Tree = TypeVar("Tree")


class BackgroundWriter:
    """Every worker calls each method, except `wait`. At most one checkpoint is being written at a time."""

    def __init__(self, workers: Workers, is_replicated: bool) -> None:
        self._workers, self._is_replicated = workers, is_replicated
        self._writing: futures.Future[None] | None = None
        self._announced: bool | None = None

    def suits(self, trainer_state: dict[str, Any]) -> bool:
        """Whether this state is large, and every machine has the memory for a copy of its part."""
        tensors, workers = tensors_in(trainer_state), self._workers
        if not workers.broadcast(bytes_of(tensors) >= LARGE_BYTES):
            return False
        local_bytes = bytes_of([tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors])
        if workers.is_rank_zero and not self._is_replicated:
            # The weights are gathered for their file, and then copied.
            local_bytes += 2 * bytes_of(trainer_state["weights"])
        parts = workers.gather((socket.gethostname(), local_bytes, available_memory()))
        fits = all(
            sum(size for other, size, _ in parts if other == host) <= _LARGEST_SHARE * available
            for host, _, available in parts
        )
        if fits != self._announced:
            self._announced = fits
            how = "are written in the background" if fits else "stall training: memory has no room for a copy"
            logger.info("Checkpoints %s.", how)
        return fits

    def start(self, content: Tree, write: Callable[[Tree, Workers], None]) -> None:
        """`write` gets a copy of `content`, and the workers with which its thread may communicate."""
        workers = self._workers
        # Without collectives, rank zero's save outlives the other workers.
        writers = Workers(workers.device) if self._is_replicated else workers.for_background()
        off_the_gpu = {id(tensor): tensor.to("cpu") for tensor in tensors_in(content) if cuda.is_gpu(tensor.device)}
        box = [copy.deepcopy(content, off_the_gpu)]

        def work() -> None:
            if workers.is_rank_zero or not self._is_replicated:
                with cuda.as_current(workers.device):
                    write(box.pop(), writers)

        thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._writing = thread.submit(work)
        thread.shutdown(wait=False)

    def finish_if_done(self) -> None:
        if self._writing and self._workers.gather_numbers([self._writing.done()]).all():
            self.finish()

    def finish(self) -> None:
        """If the writing has failed on one worker, this raises on all."""
        if self._writing:
            self._workers.on_all_ranks(self._writing.result)
            self._writing = None
            release_freed_memory()

    def wait(self) -> BaseException | None:
        """Waits without a collective, for a run that is ending. Returns the error of the writing, if any."""
        return self._writing.exception() if self._writing else None
