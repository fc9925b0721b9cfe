"""The training step: one update of the weights, with the precision, trace and parallelism around a task's model."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Job, Loss, PlannedBatch, call_with
from sockeye_like.device import memory
from sockeye_like.device.rng import restoring_buffers
from sockeye_like.storage.migrations import State
from sockeye_like.storage.weights import Weights
from sockeye_like.training.cut import Pass
from sockeye_like.training.distributed.parallelism import Parallelism
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.memory import NO_ROOM_FOR_THE_OPTIMIZER, ActivationCheckpointing, explaining_out_of_memory
from sockeye_like.training.optim.ema import MovingAverage
from sockeye_like.training.optim.optimizers import build_optimizer, choose_muon_matrices, move_state_to_parameters
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.passes import PassRunner, Prefetcher
from sockeye_like.training.precision.modes import Precision
from sockeye_like.training.progress import Meter
from sockeye_like.training.proving import switch_on
from sockeye_like.training.sizing import Sizer, few_rows
from sockeye_like.training.tracing.compiled import Compiled
from sockeye_like.training.tracing.execution import WithLoss, executable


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
    #: Whether memory ran out, so that passes are smaller from this update on
    was_cut: bool = False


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
        #: Called before an update is done again, to undo what it has done to the buffers
        self.before_retry: Callable[[], None] = lambda: None
        self._job = job
        self._model = model = job.task.model
        self._optimization = optimization = settings.optimization
        self._workers = workers
        execution = settings.execution
        with contextlib.ExitStack() as cleanup:
            self.loader = Prefetcher(workers.device, execution.loader_workers)
            cleanup.callback(self.loader.close)
            parallelism.place(job, precision)
            cleanup.push(lambda failure, *_: parallelism.release(failure is not None))
            small = self._small_pass()
            example = self.loader.on_device(small)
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
                with precision.computing(), explaining_out_of_memory(len(small.rows), small.width, job):
                    required = bool(execution.given("execution"))
                    runnable = executable(
                        model, execution.execution_in_use, inputs, required, job.untraceable, job.needs_checked_trace
                    )
            #: How the model runs, for the log
            self.execution = runnable.description
            if runnable.is_trace:
                self.execution += f" on a {'validation' if job.validation else 'training'} batch"
            self._compiled = (
                Compiled(job, precision, execution, workers.device) if execution.execution == "compile" else None
            )
            self.runner = PassRunner(job, settings.seed, precision, parallelism, workers, self.loader)
            self.runner.start(self._compiled or WithLoss(job.task, runnable.module, precision), small)
            self.clock = self.runner.clock
            self.sizer = Sizer(job, settings, self.runner, precision, workers, small)
            if job.start.base_weights:
                # Only now, since a trace finds the parameters through the state dict.
                cleanup.enter_context(_leaving_out(model, job.start.base_weights))
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> "TrainingStep":
        return self

    def __exit__(self, *failure: Any) -> None:
        self._cleanup.__exit__(*failure)

    def fit(self) -> None:
        """Finds the size of a pass, and then compiles for passes of that size. Call it before the first update."""
        compiled = self._compiled
        self.sizer.fit(keeps_graphs=bool(compiled and compiled.can_graph))
        if compiled:
            trial = max([*self.sizer.largest, self.sizer.small], key=lambda trial: trial.size)
            switch_on(compiled, self.runner, trial, self.precision, self._workers)
            self.execution = compiled.description

    def passes(self, batches: Sequence[PlannedBatch], first_number: int) -> list[Pass]:
        return self.sizer.cut.passes(self._workers.rank, batches, first_number)

    def update(
        self, batches: Sequence[PlannedBatch], first_number: int, update: int, prefetch: Callable[[], None]
    ) -> UpdateResult:
        """Every worker is given all the batches of the update, and takes its share.

        `prefetch` plans the coming batches. It is called while a GPU is busy with this update's passes.
        """
        start, clock, workers, cut = time.perf_counter(), self.clock, self._workers, self.sizer.cut
        with clock.phase("computing"):
            if batches[0].checksum is not None:
                self._check_same_everywhere(batches)
            losses, intact = self._gradients(batches, first_number, update)
            with clock.phase("loading"):
                prefetch()
            norm = self.parallelism.clip_gradients(self.precision.masters, self._optimization)
            # The norm is the same on every worker, so all decide alike.
            usable = norm.isfinite() & intact
            # With no collective after the step, a lost worker never leaves an update half done. A GPU must not wait.
            meter = self._meter(losses) if workers.device.type == "cpu" else None
            self.before_optimizer_step()
            with clock.label("optimizer"), memory.explaining_out_of_memory(lambda: NO_ROOM_FOR_THE_OPTIMIZER):
                self.precision.step(usable)
                if self._ema:
                    self._ema.update(update)
            # Only now, with all of its work queued, does the host wait for a GPU.
            meter, rate = meter or self._meter(losses), float(self.optimizer.param_groups[0]["lr"])
            outcome = float(norm), bool(usable), self.precision.scale
        clock.count_as_waiting(waited := self.parallelism.seconds_waited())
        return UpdateResult(meter, rate, *outcome, time.perf_counter() - start - waited, waited, self.sizer.cut != cut)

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
            if self.recomputation:
                stack.enter_context(self.recomputation.detached())
            stack.enter_context(self.parallelism.whole_on_rank_zero())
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
        with self.clock.phase("waiting"):
            checksums = self._workers.gather_numbers([sum(batch.checksum or 0 for batch in batches)])
        if len(checksums.unique()) > 1:
            raise UserError(
                "The workers have read different batches from the training data. The trainer shares batches out "
                "itself, so a stream must not split itself by rank, and may draw only from the global generators of "
                "torch, NumPy and random, or from one with a fixed seed."
            )

    def _gradients(self, batches: Sequence[PlannedBatch], first_number: int, update: int) -> tuple[list[Loss], bool]:
        """Leaves the gradient of the update's mean loss. Returns this worker's losses, and False after an overflow."""
        planned_count = sum(batch.count for batch in batches)
        while True:
            passes = self.passes(batches, first_number)
            # Gradients are averaged over the workers.
            losses, count, shortage = self.runner.run(passes, self._workers.count / planned_count)
            if not shortage:
                break
            self.before_retry()
            self.loader.forget()
            self.sizer.shrink(shortage, update)
        self.clock.flops += self.sizer.flops.of(passes)
        intact, factor = self.precision.unscale(), planned_count / max(1, count)
        for master in self.precision.masters if factor != 1 else ():
            if master.grad is not None:
                master.grad.mul_(factor)
        return losses, intact

    def _meter(self, losses: Sequence[Loss]) -> Meter:
        local = Meter.of(losses)
        with self.clock.phase("waiting"):
            return local.summed_over(self._workers)

    def _small_pass(self) -> Pass:
        """What the model is traced and tried on."""
        job = self._job
        # Batch normalization cannot train on a single example.
        batch = min(job.validation or job.batch_loader.peek(1), key=lambda batch: (batch.examples < 2, batch.count))
        small, whole = few_rows(batch), Pass.of_widest(batch, len(batch.widths))
        if job.needs_checked_trace and len(small.rows) < len(whole.rows) and not self._takes(small):
            return whole
        return small

    @torch.no_grad()
    def _takes(self, small: Pass) -> bool:
        """A user's model may be written for one batch size."""
        task, batch = self._job.task, self.loader.on_device(small)
        try:
            with restoring_buffers(self._model), self.parallelism.whole_on_rank_zero():
                if self._workers.is_rank_zero:
                    task.loss(call_with(self._model.eval(), task.inputs(batch, False)), batch)
            takes = True
        except Exception as error:
            takes = memory.is_out_of_memory(error)
        self._model.train()
        return self._workers.broadcast(takes)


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
