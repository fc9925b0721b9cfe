"""The training step: one update of the weights, with the precision, trace and parallelism around a task's model."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import (
    Batch,
    Job,
    Loss,
    PlannedBatch,
    call_with,
    expecting_gradient,
    running_dummy_batch,
)
from sockeye_like.device import cuda
from sockeye_like.device.rng import reseed, restoring_buffers
from sockeye_like.storage.migrations import State
from sockeye_like.storage.weights import Weights
from sockeye_like.training.distributed.parallelism import Parallelism
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.memory import ActivationCheckpointing, explaining_out_of_memory
from sockeye_like.training.optim.ema import MovingAverage
from sockeye_like.training.optim.optimizers import build_optimizer, choose_muon_matrices, move_state_to_parameters
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.precision.modes import Precision
from sockeye_like.training.progress import Meter
from sockeye_like.training.tracing.execution import executable

_THREADS_FOR_A_GPU = 2


@dataclass(frozen=True)
class UpdateResult:
    """Apart from the times, it is the same on every worker."""

    meter: Meter
    learning_rate: float
    gradient_norm: float
    #: False where the gradient was not finite and the weights were left alone
    applied: bool
    #: The loss scale of the next update. It is 1 except in float16.
    loss_scale: float
    step_seconds: float
    wait_seconds: float


class Prefetcher:
    """Loads batches, ahead of time if it has threads. A batch is the same either way."""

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


class TrainingStep:
    """Every worker calls each method. Leaving it gives the model back as it was, apart from its weights."""

    def __init__(
        self,
        job: Job,
        settings: TrainerSettings,
        precision: Precision,
        parallelism: Parallelism,
        workers: Workers,
        resumed: State | None,
    ) -> None:
        """`resumed` only decides how the optimizer is built. `load_state_dict` loads it."""
        self.precision = precision
        self.parallelism = parallelism
        #: Called in each update just before anything but gradients and buffers changes
        self.before_optimizer_step: Callable[[], None] = lambda: None
        self._job = job
        self._model = model = job.task.model
        self._seed = settings.seed
        self._optimization = optimization = settings.optimization
        self._workers = workers
        execution = settings.execution
        with contextlib.ExitStack() as cleanup:
            self.loader = Prefetcher(workers.device, execution.loader_workers)
            cleanup.callback(self.loader.close)
            parallelism.place(job, precision)
            cleanup.push(lambda failure, *_: parallelism.release(failure is not None))
            # Batch normalization cannot train on a single example.
            smallest = min(
                job.validation or job.batch_loader.peek(1), key=lambda batch: (batch.examples < 2, batch.count)
            )
            example = self.loader.on_device(smallest)
            #: The names of the parameters that Muon updates, or None with another optimizer
            self.muon_matrices: list[str] | None = None
            if job.custom_optimizer:
                self.optimizer = job.custom_optimizer.optimizer
                move_state_to_parameters(self.optimizer)
            else:
                if optimization.optimizer == "muon":
                    self.muon_matrices = choose_muon_matrices(job, example, resumed)
                self.optimizer = build_optimizer(model, optimization, self.muon_matrices or [])
            self.recomputation = ActivationCheckpointing(model) if execution.activation_checkpointing else None
            if self.recomputation:
                # Before Apex attaches, which wraps whatever forward method it finds.
                cleanup.enter_context(self.recomputation.attached())
            precision.attach(model, self.optimizer)
            cleanup.callback(precision.detach)
            # A user's model may bring gradients, which would be added to the first update's.
            precision.clear_gradients()
            trained = [master for master in precision.masters if master.requires_grad]
            self._ema = MovingAverage(trained, optimization.ema_decay) if optimization.ema_decay else None
            with restoring_buffers(model):
                inputs = precision.cast_inputs(job.task.inputs(example, True))
                with precision.computing(), explaining_out_of_memory(inputs, job.batch_size_setting):
                    required = bool(execution.given("execution"))
                    runnable = executable(
                        model, execution.execution_in_use, inputs, required, job.untraceable, job.needs_checked_trace
                    )
                #: How the model runs, for the log
                self.execution = runnable.description
                if runnable.is_trace:
                    self.execution += f" on a {'validation' if job.validation else 'training'} batch"
                self._module = parallelism.wrap(runnable.module, lambda module: self._trial_pass(module, example))
            if job.start.base_weights:
                # Only now, since a trace finds the parameters through the state dict.
                cleanup.enter_context(_leaving_out(model, job.start.base_weights))
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> "TrainingStep":
        return self

    def __exit__(self, *failure: Any) -> None:
        self._cleanup.__exit__(*failure)

    def prefetch(self, batches: Sequence[PlannedBatch], first_number: int) -> None:
        """Start loading the batches of later updates."""
        self.loader.prefetch(self._local_batches(batches, first_number))

    def update(self, batches: Sequence[PlannedBatch], first_number: int, update: int) -> UpdateResult:
        """Every worker is given all the batches of the update, and takes its share."""
        start, workers = time.perf_counter(), self._workers
        if batches[0].checksum is not None:
            self._check_same_everywhere(batches)
        # Gradients are averaged over the workers, and the loss is to be a mean over the whole update.
        planned_count = sum(batch.count for batch in batches)
        weight, local = workers.count / planned_count, self._local_batches(batches, first_number)
        if len(local) < math.ceil(len(batches) / workers.count):
            self._run_dummy_batch(batches, first_number, is_last=not local)
        losses = [
            self._accumulate(self.loader.on_device(batch, number), number, weight, is_last=number == local[-1][0])
            for number, batch in local
        ]
        intact = self.precision.unscale()
        if batches[0].is_estimate:
            counted = workers.gather_numbers([sum(loss.count for loss in losses)]).sum()
            self._scale_gradients(planned_count / max(1, float(counted)))
        norm = self.parallelism.clip_gradients(self.precision.masters, self._optimization)
        # The norm is the same on every worker, so all decide alike.
        usable = norm.isfinite() & intact
        # With no collective after the step, losing a worker never leaves an update half done. A GPU must not wait here.
        meter = self._meter(losses) if workers.device.type == "cpu" else None
        self.before_optimizer_step()
        self.precision.step(usable)
        if self._ema:
            self._ema.update(update)
        # Only now, with all of its work queued, does the host wait for a GPU.
        meter, rate = meter or self._meter(losses), float(self.optimizer.param_groups[0]["lr"])
        outcome = float(norm), bool(usable), self.precision.scale
        waited = self.parallelism.seconds_waited()
        return UpdateResult(meter, rate, *outcome, time.perf_counter() - start - waited, waited)

    @contextlib.contextmanager
    def evaluating(self, weights: Weights | None = None) -> Iterator[nn.Module]:
        """The eager model in float32 and without dropout. It is sure to be whole only on rank zero.

        It has rank zero's `weights`, or else the moving average if there is one.
        """
        with self._as_validated(), contextlib.ExitStack() as stack:
            if weights is not None:
                current = self.parallelism.local_weights(self._model, copy=True)
                self.parallelism.load_weights(self._model, weights)
                stack.push(lambda failure, *_: None if failure else self.parallelism.load_weights(self._model, current))
            stack.enter_context(self.parallelism.whole_on_rank_zero())
            if self.recomputation:
                stack.enter_context(self.recomputation.detached())
            stack.callback(self._model.train)
            yield self._model.eval()

    def weights(self) -> Weights:
        """This worker's part of the weights that are validated and saved. The next update may change them."""
        with self._as_validated():
            # The model holds the moving average only for now.
            return self.parallelism.local_weights(self._model, copy=bool(self._ema))

    def state_dict(self) -> dict[str, Any]:
        """This worker's part of the trainer state, to be saved before the next update. The keys are stored."""
        state = {"weights": self.weights(), "moments": self.parallelism.optimizer_state(self.optimizer)}
        if self._ema:
            with self.precision.as_float32():
                state["unaveraged"] = self.parallelism.local_weights(self._model, copy=False)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """`state` is this worker's part, which may be empty. It is used up: the optimizer adopts its tensors."""
        with self.precision.as_float32():
            self.parallelism.load_weights(self._model, state.get("weights", {}))
            if self._ema:
                self._ema.restart()
                self.parallelism.load_weights(self._model, state.get("unaveraged", {}))
        self.parallelism.load_optimizer_state(self.optimizer, state.get("moments", {}))

    @contextlib.contextmanager
    def _as_validated(self) -> Iterator[None]:
        with self.precision.as_float32(), self._ema.in_place() if self._ema else contextlib.nullcontext():
            yield

    def _check_same_everywhere(self, batches: Sequence[PlannedBatch]) -> None:
        if len(self._workers.gather_numbers([sum(batch.checksum or 0 for batch in batches)]).unique()) > 1:
            raise UserError(
                "The workers have read different batches from the training data. The trainer shares batches out "
                "itself, so a stream must not split itself by rank, and may draw only from the global generators of "
                "torch, NumPy and random, or from one with a fixed seed."
            )

    def _local_batches(self, batches: Sequence[PlannedBatch], first_number: int) -> list[tuple[int, PlannedBatch]]:
        return list(enumerate(batches, first_number))[self._workers.rank :: self._workers.count]

    def _meter(self, losses: Sequence[Loss]) -> Meter:
        return Meter.of(losses).summed_over(self._workers)

    def _scale_gradients(self, factor: float) -> None:
        for master in self.precision.masters:
            if master.grad is not None and factor != 1:
                master.grad.mul_(factor)

    def _accumulate(self, batch: Batch, number: int, weight: float, is_last: bool) -> Loss:
        """Add the gradient of one batch."""
        reseed(self._workers.device, self._seed, number)
        with self.parallelism.backward_pass(synchronize=is_last), self._forward(self._module, batch, weight) as loss:
            # A loss that is not finite spoils its gradient, which is how every worker comes to skip the update.
            weighted = loss.total * (weight + 0 * loss.total.detach())
            with self.precision.scaling(weighted, is_last) as scaled:
                self.parallelism.backward(scaled, synchronize=is_last)
        return dataclasses.replace(loss, total=loss.total.detach())

    def _run_dummy_batch(self, batches: Sequence[PlannedBatch], first_number: int, is_last: bool) -> None:
        """A worker that is short of a batch runs one that counts for nothing, to take part in each collective.

        It is a training batch, because a user's `SyncBatchNorm` cannot be told to ignore it.
        """
        number, smallest = min(enumerate(batches, first_number), key=lambda numbered: numbered[1].count)
        with running_dummy_batch(), restoring_buffers(self._model, synchronized_too=False):
            self._accumulate(self.loader.on_device(smallest), number, 0.0, is_last)

    def _trial_pass(self, module: nn.Module, batch: Batch) -> None:
        with self._forward(module, batch, 0.0) as loss:
            self.parallelism.backward(loss.total * 0.0, synchronize=True)
        self.precision.clear_gradients()

    @contextlib.contextmanager
    def _forward(self, module: nn.Module, batch: Batch, weight: float) -> Iterator[Loss]:
        """It is a context so that running out of memory in the backward pass is explained too."""
        task = self._job.task
        inputs = self.precision.cast_inputs(task.inputs(batch, True))
        with explaining_out_of_memory(inputs, self._job.batch_size_setting):
            with self.precision.computing(), expecting_gradient(weight * self.precision.scale):
                loss = task.loss(call_with(module, inputs), batch)
            yield loss


@contextlib.contextmanager
def _leaving_out(model: nn.Module, names: Collection[str]) -> Iterator[None]:
    """While it lasts, the model's state dict neither has nor needs `names`, which the run stores only once."""

    def drop(_: nn.Module, state: dict[str, Tensor], *__: Any) -> None:
        for name in names:
            state.pop(name, None)

    def excuse(_: nn.Module, keys: Any) -> None:
        keys.missing_keys[:] = [name for name in keys.missing_keys if name not in names]

    with model.register_state_dict_post_hook(drop), model.register_load_state_dict_post_hook(excuse):
        yield
