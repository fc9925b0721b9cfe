"""One update of the weights: precision, trace and DDP around a task's model, and the optimiser."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sockeye_like.config.training import TrainerOptions
from sockeye_like.protocols import Loss, PlannedBatch, Task, expecting_gradient
from sockeye_like.training.exchange import Exchange
from sockeye_like.training.execution import executable
from sockeye_like.training.memory import explaining_lack_of_memory
from sockeye_like.training.optimizers import build_optimizer, clip_gradients
from sockeye_like.training.precision import Precision
from sockeye_like.training.randomness import reseed
from sockeye_like.training.tally import Tally
from sockeye_like.training.workers import Workers
from sockeye_like.weight_files import Weights, copy_to_cpu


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
        self, task: Task, example: PlannedBatch, options: TrainerOptions, precision: Precision, workers: Workers
    ) -> None:
        self.precision = precision
        self._task = task
        self._example = example
        self._options = options
        self._workers = workers
        model = task.model.to(workers.device)
        self._optimizer = build_optimizer(model, options)
        precision.attach(model, self._optimizer)
        with _restoring_buffers(model):
            inputs = precision.cast_inputs(task.inputs(example.load().to(workers.device), True))
            with precision.computing(), explaining_lack_of_memory(inputs):
                module = executable(model, options.execution, inputs)
            self._exchange = Exchange(module, workers, options.gradient_compression)
            if workers.count > 1:
                self._settle_buckets()

    def update(self, batches: Sequence[PlannedBatch], first_number: int, rate: float) -> Update:
        """Every worker is given all the batches of the update, and takes its own."""
        start, workers = time.perf_counter(), self._workers
        # DDP averages over the workers, and the loss is to be a mean over the whole update.
        weight = workers.count / sum(batch.count for batch in batches)
        own = list(enumerate(batches, first_number))[workers.rank :: workers.count]
        losses = [self._learn(batch, number, weight, last=number == own[-1][0]) for number, batch in own]
        if not own:
            self._learn(self._example, first_number, 0.0, last=True)
        intact = self.precision.unscale()
        norm = float(clip_gradients(self.precision.masters, self._options))
        tally = Tally(*workers.gather_numbers(Tally.of(losses).numbers).sum(0).tolist())
        waited = time.perf_counter() - self._exchange.sent_at if workers.count > 1 else 0.0
        # The gradients are the same everywhere by now, so all decide alike.
        usable = intact and math.isfinite(norm) and math.isfinite(tally.total)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self.precision.step(usable)
        return Update(tally, rate, norm, usable, time.perf_counter() - start - waited, waited)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        """The eager model, in float32 and without dropout."""
        with self.precision.as_float32():
            try:
                yield self._task.model.eval()
            finally:
                self._task.model.train()

    def weights(self) -> Weights:
        with self.precision.as_float32():
            return copy_to_cpu(self._task.model.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """A copy, on the CPU."""
        moments = self._optimizer.state_dict()["state"]
        return {"weights": self.weights(), "moments": {index: copy_to_cpu(one) for index, one in moments.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self.precision.as_float32():
            self._task.model.load_state_dict(state["weights"])
        # The optimiser would adopt these very tensors, and the best state must outlive a rollback to it.
        moments = {index: copy_to_cpu(one) for index, one in state["moments"].items()}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})

    def _learn(self, planned: PlannedBatch, number: int, weight: float, last: bool) -> Loss:
        reseed(self._workers.device, self._options.seed, number)
        with self._exchange.sending(last), self._forward(planned, weight) as loss:
            self.precision.backward(loss.total * weight, last)
        return dataclasses.replace(loss, total=loss.total.detach())

    @contextlib.contextmanager
    def _forward(self, planned: PlannedBatch, weight: float) -> Iterator[Loss]:
        batch = planned.load().to(self._workers.device)
        inputs = self.precision.cast_inputs(self._task.inputs(batch, True))
        with explaining_lack_of_memory(inputs):
            with self.precision.computing(), expecting_gradient(weight * self.precision.scale):
                loss = self._task.loss(self._exchange.module(*inputs), batch)
            yield loss

    def _settle_buckets(self) -> None:
        """DDP regroups the gradients after its first pass, which changes the order of their sums.

        With that pass out of the way, the first update after a resume rounds as it would have in an unbroken run.
        """
        with self._forward(self._example, 0.0) as loss:
            (loss.total * 0.0).backward()
        self.precision.clear_gradients()


@contextlib.contextmanager
def _restoring_buffers(model: nn.Module) -> Iterator[None]:
    found: list[tuple[Tensor, Tensor]] = [(buffer, buffer.clone()) for buffer in model.buffers()]
    yield
    for buffer, values in found:
        buffer.copy_(values)
