"""Data parallelism: every worker holds the whole model, and DDP averages the gradients. Also for a single process."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sockeye_like.core.protocols import Job
from sockeye_like.device import cuda
from sockeye_like.device.torch_compat import ddp_without_buffer_sync
from sockeye_like.storage.weights import Weights, copy_to_cpu, on_cpu
from sockeye_like.training.distributed.parallelism import COMPRESSED_TYPES, ParameterUse
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.optim.optimizers import OptimizerState, clip_by
from sockeye_like.training.optim.options import OptimizerOptions
from sockeye_like.training.precision.modes import Precision


class DataParallel:
    """A `Parallelism`. All workers hold the same state, so rank zero saves all of it and the others nothing."""

    is_replicated, mesh = True, None

    def __init__(self, workers: Workers, gradient_compression: str) -> None:
        self._workers = workers
        self._sent_as = COMPRESSED_TYPES.get(gradient_compression)
        self._ddp: DistributedDataParallel | None = None
        self._use: ParameterUse | None = None
        #: During an exchange at level O2: the float32 gradient for each half-precision parameter
        self._sums: dict[Tensor, Tensor] = {}
        #: From this worker's last all-reduce to the end of the pass, it only waits for the others.
        self._waiting = cuda.Stopwatch(workers.device)

    @property
    def description(self) -> str | None:
        if self._workers.control is None:
            return None
        return f"DDP over {cuda.collective_backend(self._workers.device)}"

    def place(self, job: Job, precision: Precision) -> None:
        self._precision = precision
        model, self._may_skip_parameters = job.task.model, job.may_skip_parameters
        if self._workers.count > 1 and not job.start.is_seeded:
            self.load_weights(model, self.local_weights(model, copy=False))
        model.to(self._workers.device)

    def release(self, has_failed: bool) -> None:
        """The model is whole as it is."""

    def wrap(self, module: nn.Module) -> nn.Module:
        if self._workers.control is None:
            return module
        # DDP's buffer broadcast would overwrite each worker's own statistics, and costs a collective in every update.
        self._ddp = ddp_without_buffer_sync(module)
        self._ddp.register_comm_hook(None, self._all_reduce)
        if self._may_skip_parameters:
            self._use = ParameterUse(module.parameters(), self._workers)
        return self._ddp

    def abandon_update(self) -> None:
        """DDP has no public way back from half a backward pass, so a new one takes its place."""
        self._ddp = self._use = None
        self._sums.clear()

    def backward_pass(self, synchronize: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._ddp is None or synchronize else self._ddp.no_sync()

    def backward(self, loss: Tensor, synchronize: bool) -> None:
        """DDP's own `find_unused_parameters` would miss a weight that only the loss uses."""
        missed = []
        if self._use:
            missed = self._use.backward(loss, {parameter: parameter for parameter in self._use.parameters})
        else:
            loss.backward()
        if self._ddp is None or not synchronize:
            return
        # DDP waits for a gradient of every parameter.
        if missed:
            torch.autograd.backward(missed, [parameter.new_zeros(()).expand_as(parameter) for parameter in missed])
        self._waiting.stop()
        master_of = self._precision.master_of
        while self._sums:
            copy, total = self._sums.popitem()
            copy.grad, master_of[copy].grad = None, total.to(master_of[copy].dtype)
        for parameter in self._use.unused_everywhere() if self._use else ():
            master_of.get(parameter, parameter).grad = None

    def seconds_waited(self) -> float:
        return self._waiting.seconds() if self._workers.count > 1 else 0.0

    def clip_gradients(self, parameters: Sequence[Tensor], options: OptimizerOptions) -> Tensor:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        norm = nn.utils.get_total_norm(values, options.gradient_norm_order)
        clip_by(norm, parameters, options)
        return norm

    def whole_on_rank_zero(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def local_weights(self, model: nn.Module, copy: bool) -> Weights:
        return (copy_to_cpu if copy else on_cpu)(model.state_dict()) if self._workers.is_rank_zero else {}

    def gathered(self, weights: Weights) -> Weights:
        return weights

    def load_weights(self, model: nn.Module, weights: Weights) -> None:
        model.load_state_dict(self._broadcast(weights))

    def optimizer_state(self, optimizer: Optimizer) -> OptimizerState:
        state = optimizer.state_dict()["state"] if self._workers.is_rank_zero else {}
        return {index: on_cpu(values) for index, values in state.items()}

    def load_optimizer_state(self, optimizer: Optimizer, state: OptimizerState) -> None:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": self._broadcast(state)})

    def _broadcast(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        """Sends the entries one by one, since a message takes several times its size in memory."""
        return {key: self._workers.broadcast(entries.get(key)) for key in self._workers.broadcast(list(entries))}

    def _all_reduce(self, group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        local = bucket.buffer()
        total = self._with_earlier_passes(bucket) if self._precision.master_of else local
        sent = total.to(self._sent_as or total.dtype).div_(self._workers.count)

        def received(future: torch.futures.Future[list[Tensor]]) -> Tensor:
            mean = future.value()[0]
            if sent is local:
                return mean
            total.copy_(mean)
            return local

        if bucket.is_last():
            self._waiting.start()
        work: Any = dist.all_reduce(sent, group=group, async_op=True)
        result: torch.futures.Future[Tensor] = work.get_future().then(received)
        return result

    def _with_earlier_passes(self, bucket: dist.GradBucket) -> Tensor:
        """Sums in float32. A bucket of half-precision copies has only the last pass, and their masters the rest."""
        total, start = bucket.buffer().float(), 0
        for copy in bucket.parameters():
            master = self._precision.master_of[copy]
            self._sums[copy] = view = total.as_strided(copy.shape, copy.stride(), start)
            if master.grad is not None:
                view.add_(master.grad)
            master.grad, start = None, start + copy.numel()
        return total
