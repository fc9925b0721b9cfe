"""One update of the weights: precision, trace and DDP around a task's model, and the optimiser."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from sockeye_like.config.training import TrainerSettings
from sockeye_like.core.protocols import Batch, Job, Loss, PlannedBatch, expecting_gradient
from sockeye_like.runtime.weight_files import Weights, copy_to_cpu
from sockeye_like.training.distributed.ddp import Exchange
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.execution import executable, recompute_layers
from sockeye_like.training.exported_trace import restoring_buffers
from sockeye_like.training.loader import Loader
from sockeye_like.training.memory import explaining_lack_of_memory
from sockeye_like.training.optim.ema import MovingAverage
from sockeye_like.training.optim.optimizers import build_optimizer, clip_gradients
from sockeye_like.training.precision.modes import Precision
from sockeye_like.training.randomness import reseed
from sockeye_like.training.tally import Tally


@dataclass(frozen=True)
class Update:
    """Apart from the times, the same on every worker."""

    tally: Tally
    rate: float
    gradient_norm: float
    #: False where the gradient was not finite and the weights were left alone
    applied: bool
    step_seconds: float
    wait_seconds: float


class Learner:
    def __init__(
        self, job: Job, example: PlannedBatch, options: TrainerSettings, precision: Precision, workers: Workers
    ) -> None:
        self.precision = precision
        self._task = task = job.task
        self._example = example
        self._options = options
        self._workers = workers
        model = task.model.to(workers.device)
        self.optimizer = (
            job.own_optimizer.optimizer if job.own_optimizer else build_optimizer(model, options.optimization)
        )
        precision.attach(model, self.optimizer)
        self.loader = Loader(workers.device, options.execution.loader_workers)
        self._average = (
            MovingAverage(precision.masters, options.optimization.ema_decay) if options.optimization.ema_decay else None
        )
        if options.execution.activation_checkpointing:
            recompute_layers(model)
        with restoring_buffers(model):
            inputs = precision.cast_inputs(task.inputs(self.loader.on_device(example), True))
            with precision.computing(), explaining_lack_of_memory(inputs):
                runnable = executable(
                    model, options.execution.execution_in_use, inputs, required=bool(options.given("execution"))
                )
            #: How the model runs, for the log
            self.execution = runnable.description
            self._exchange = Exchange(runnable.module, workers, options.execution.gradient_compression)
            if workers.count > 1:
                self._settle_buckets()

    def expect(self, batches: Sequence[PlannedBatch], first_number: int) -> None:
        """Start loading later updates' batches."""
        self.loader.expect(self._own(batches, first_number))

    def update(self, batches: Sequence[PlannedBatch], first_number: int, update: int) -> Update:
        """Every worker is given all the batches of the update, and takes its own."""
        start, workers = time.perf_counter(), self._workers
        # DDP averages over the workers, and the loss is to be a mean over the whole update.
        planned_count = sum(batch.count for batch in batches)
        weight, own = workers.count / planned_count, self._own(batches, first_number)
        # All run as many passes, since a synchronised norm exchanges in each.
        if len(own) < math.ceil(len(batches) / workers.count):
            self._learn(self.loader.on_device(self._example), first_number, 0.0, last=not own)
        losses = [
            self._learn(self.loader.on_device(batch, number), number, weight, last=number == own[-1][0])
            for number, batch in own
        ]
        waited = time.perf_counter() - self._exchange.sent_at if workers.count > 1 else 0.0
        intact = self.precision.unscale()
        if batches[0].is_estimate:
            self._scale_gradients(planned_count / max(1, self._tally(losses).count))
        norm = clip_gradients(self.precision.masters, self._options.optimization)
        # The gradients are the same everywhere by now, so all decide alike.
        usable = norm.isfinite() & intact
        self.precision.step(usable)
        if self._average:
            self._average.follow(update)
        # Only now, with all of its work handed out, does the host wait for a GPU.
        tally, rate = self._tally(losses), float(self.optimizer.param_groups[0]["lr"])
        return Update(tally, rate, float(norm), bool(usable), time.perf_counter() - start - waited, waited)

    def close(self) -> None:
        self.loader.close()
        self.precision.detach()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        """The eager model, in float32, without dropout, and with the moving average if there is one."""
        with self.precision.as_float32(), self._average.in_place() if self._average else contextlib.nullcontext():
            try:
                yield self._task.model.eval()
            finally:
                self._task.model.train()

    def weights(self) -> Weights:
        """Those that are validated and saved."""
        with self.evaluating() as model:
            return copy_to_cpu(model.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """A copy, on the CPU."""
        moments = self.optimizer.state_dict()["state"]
        state: dict[str, Any] = {
            "weights": self.weights(),
            "moments": {index: copy_to_cpu(one) for index, one in moments.items()},
        }
        if self._average:
            with self.precision.as_float32():
                state["unaveraged"] = copy_to_cpu(self._task.model.state_dict())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self.precision.as_float32():
            self._task.model.load_state_dict(state["weights"])
            if self._average:
                self._average.restart()
                self._task.model.load_state_dict(state["unaveraged"])
        # The optimiser would adopt these very tensors, and the best state must outlive a rollback to it.
        moments = {index: copy_to_cpu(one) for index, one in state["moments"].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

    def _own(self, batches: Sequence[PlannedBatch], first_number: int) -> list[tuple[int, PlannedBatch]]:
        return list(enumerate(batches, first_number))[self._workers.rank :: self._workers.count]

    def _tally(self, losses: Sequence[Loss]) -> Tally:
        return Tally(*self._workers.gather_numbers(Tally.of(losses).numbers).sum(0).tolist())

    def _scale_gradients(self, factor: float) -> None:
        for master in self.precision.masters:
            if master.grad is not None and factor != 1:
                master.grad.mul_(factor)

    def _learn(self, batch: Batch, number: int, weight: float, last: bool) -> Loss:
        reseed(self._workers.device, self._options.seed, number)
        with self._exchange.sending(last), self._forward(batch, weight) as loss:
            # A loss that is not finite spoils its gradient, which is how every worker comes to skip the update.
            self.precision.backward(loss.total * (weight + 0 * loss.total.detach()), last)
        return dataclasses.replace(loss, total=loss.total.detach())

    @contextlib.contextmanager
    def _forward(self, batch: Batch, weight: float) -> Iterator[Loss]:
        inputs = self.precision.cast_inputs(self._task.inputs(batch, True))
        with explaining_lack_of_memory(inputs):
            with self.precision.computing(), expecting_gradient(weight * self.precision.scale):
                loss = self._task.loss(self._exchange.module(*inputs), batch)
            yield loss

    def _settle_buckets(self) -> None:
        """DDP regroups the gradients after its first pass, which changes the order of their sums.

        With that pass out of the way, the first update after a resume rounds as it would have in an unbroken run.
        """
        with self._forward(self.loader.on_device(self._example), 0.0) as loss:
            (loss.total * 0.0).backward()
        self.precision.clear_gradients()
