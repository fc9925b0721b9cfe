"""Running a worker's passes forward and backward, and getting over one that runs out of memory."""

import contextlib
import dataclasses
import gc
import socket
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from sockeye_like.core.errors import first_line
from sockeye_like.core.protocols import Batch, Job, Loss, expecting_gradient, running_dummy_batch
from sockeye_like.device import cuda
from sockeye_like.device.memory import Ceiling, is_out_of_memory
from sockeye_like.device.rng import reseed, restoring_buffers
from sockeye_like.process.lifecycle import release_freed_memory
from sockeye_like.training.clock import Clock
from sockeye_like.training.cut import Pass
from sockeye_like.training.distributed.lockstep import Lockstep
from sockeye_like.training.distributed.parallelism import Parallelism
from sockeye_like.training.distributed.workers import Workers, is_lost_contact
from sockeye_like.training.memory import explaining_out_of_memory
from sockeye_like.training.precision.modes import Precision
from sockeye_like.training.tracing.execution import WithLoss

_THREADS_FOR_A_GPU = 2


class Prefetcher:
    """Loads passes, ahead of time if it has threads. They are the same either way."""

    def __init__(self, device: torch.device, threads: int | None) -> None:
        self._device = device
        if threads is None:
            # Training on a CPU leaves no idle core to load on.
            threads = _THREADS_FOR_A_GPU if cuda.is_gpu(device) else 0
        self.threads = threads
        #: Gives each batch its final shape, on the host
        self.shaped: Callable[[Batch], Batch] = lambda batch: batch
        self._pool = ThreadPoolExecutor(self.threads, "loader") if self.threads else None
        self._ahead: dict[int | str, Future[Batch]] = {}

    def prefetch(self, passes: Iterable[Pass]) -> None:
        for coming in passes:
            if self._pool and not coming.is_dummy and coming.seed not in self._ahead:
                self._ahead[coming.seed] = self._pool.submit(self._load, coming)

    def on_device(self, wanted: Pass) -> Batch:
        ahead = None if wanted.is_dummy else self._ahead.pop(wanted.seed, None)
        return (ahead.result() if ahead else self._load(wanted)).to(self._device)

    def forget(self) -> None:
        self._ahead.clear()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _load(self, wanted: Pass) -> Batch:
        return cuda.pinned(self.shaped(wanted.load()), self._device)


class Shortage(NamedTuple):
    """A pass for which memory has run out."""

    rows: int
    width: int
    rank: int


class Attempt(NamedTuple):
    #: The losses of this worker's passes
    losses: list[Loss]
    #: What the losses of all workers have counted
    counted: float
    #: The smallest pass that has failed on any worker. After a shortage, no gradients are left.
    shortage: Shortage | None


class PassRunner:
    """Every worker calls each method, with the same number of passes."""

    def __init__(
        self, job: Job, seed: int, precision: Precision, parallelism: Parallelism, workers: Workers, loader: Prefetcher
    ) -> None:
        self.clock = Clock()
        hosts = workers.gather(socket.gethostname())
        self.ceiling = Ceiling(sharers=hosts.count(hosts[workers.rank]))
        #: Called between a pass's forward and backward halves, when it holds the most memory
        self.at_peak: Callable[[], None] = lambda: None
        #: The cause of this worker's latest shortage
        self.last_failure = ""
        self._job, self._seed, self._workers, self._loader = job, seed, workers, loader
        self._precision, self._parallelism = precision, parallelism
        self._lockstep = Lockstep(workers)
        self._module: Any = None

    def start(self, module: WithLoss, example: Pass) -> None:
        """`module` has its precision and its trace. `example` is a small pass, for trials."""
        self._unwrapped, self._example, self._loader.shaped = module, example, module.shaped
        self.wrap_if_needed()

    def wrap_if_needed(self) -> None:
        """A shortage leaves the model without the workers' wrapper. Setting one up takes a few small passes."""
        if self._module is not None:
            return
        self._module = self._parallelism.wrap(self._unwrapped)
        # DDP rebuilds its buckets in its second pass, which changes the order in which gradients are summed. With that
        # out of the way, the first update after a resume rounds as it would in an unbroken run. FSDP, even on a lone
        # worker, needs a dropped pass to be rid of a failed one's gradients.
        for _ in range(0 if self._workers.control is None else 2):
            self._try_example(is_last=True)
            self._precision.abandon_update()
        self.record_collectives()

    def record_collectives(self) -> None:
        """Their sizes and their order depend on DDP's buckets, and on whether the layers are compiled."""
        for is_last in (False, True) if self._workers.count > 1 and self._module is not None else ():
            with self._lockstep.recording(is_last):
                self._try_example(is_last)
        self._precision.abandon_update()

    def run(self, passes: Sequence[Pass], weight: float, may_fail: bool = False) -> Attempt:
        """Adds their gradients times `weight`, and averages the sums over the workers.

        With `may_fail`, any error counts as a shortage.
        """
        self.wrap_if_needed()
        workers, start = self._workers, self._lockstep.position()
        losses, failed = self._run_until_short(passes, weight, may_fail)
        if failed:
            self._let_go()
            self._lockstep.catch_up(start, len(passes))
        numbers = [sum(loss.count for loss in losses), *((len(failed.rows), failed.width) if failed else (0, 0))]
        # A GPU still has work queued, so the host loses no time here.
        with self.clock.phase("computing" if cuda.is_gpu(workers.device) else "waiting"):
            table = workers.gather_numbers(numbers).tolist()
        shortages = [Shortage(int(rows), int(width), rank) for rank, (_, rows, width) in enumerate(table) if rows]
        if shortages:
            self._recover()
        smallest = min(shortages, key=lambda shortage: shortage.rows * shortage.width, default=None)
        return Attempt(losses, sum(row[0] for row in table), smallest)

    def below_ceiling(self, each: Pass) -> contextlib.AbstractContextManager[None]:
        """Any worker may call this alone. A single row cannot be cut, so it may as well try its luck."""
        return self.ceiling.enforced(len(each.rows) > 1 and not cuda.is_gpu(self._workers.device))

    def _run_until_short(self, passes: Sequence[Pass], weight: float, may_fail: bool) -> tuple[list[Loss], Pass | None]:
        """The error must not outlive this call, since its traceback holds the pass's tensors."""
        losses = []
        for number, each in enumerate(passes, 1):
            try:
                if not each.is_dummy:
                    losses.append(self._accumulate(each, weight, number == len(passes)))
                    continue
                with running_dummy_batch(), restoring_buffers(self._job.task.model, synchronized_too=False):
                    self._accumulate(each, 0.0, number == len(passes))
            except Exception as error:
                if is_lost_contact(error) or not (may_fail or is_out_of_memory(error)):
                    raise
                if not self._lockstep.can_catch_up:
                    with explaining_out_of_memory(len(each.rows), each.width, self._job):
                        raise
                self.last_failure = first_line(error)
                return [], each
        return losses, None

    def _accumulate(self, each: Pass, weight: float, is_last: bool) -> Loss:
        precision, clock = self._precision, self.clock
        with clock.phase("loading"):
            batch = self._loader.on_device(each)
        reseed(self._workers.device, self._seed, each.seed)
        with self._parallelism.backward_pass(synchronize=is_last), self.below_ceiling(each):
            with clock.label("forward"), expecting_gradient(weight * precision.scale):
                loss: Loss = self._module(batch)
            self.at_peak()
            # A loss that is not finite spoils its gradient, which is how every worker comes to skip the update.
            weighted = loss.total * (weight + 0 * loss.total.detach())
            with clock.label("backward"), precision.scaling(weighted, is_last) as scaled:
                self._parallelism.backward(scaled, synchronize=is_last)
        return dataclasses.replace(loss, total=loss.total.detach())

    def _try_example(self, is_last: bool) -> None:
        example = self._example
        with (
            restoring_buffers(self._job.task.model),
            explaining_out_of_memory(len(example.rows), example.width, self._job),
        ):
            self._accumulate(example, 0.0, is_last)

    def _let_go(self) -> None:
        self._precision.clear_gradients()
        self._unwrapped.release_memory()
        gc.collect()
        release_freed_memory()
        cuda.release_cached_memory(self._workers.device)
        self.ceiling.expire()

    def _recover(self) -> None:
        """Drops a failed update. Only the next `run` wraps the model anew, since the run may have to end instead."""
        self._module = None
        self._parallelism.abandon_update()
        self._precision.abandon_update()
        if self._workers.count > 1:
            # The old wrapper must be gone, or its hooks would still fire.
            self._let_go()
        self._example = Pass.of_widest(self._example.batch, 2)
