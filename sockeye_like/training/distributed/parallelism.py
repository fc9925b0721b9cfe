"""How the workers share one model: the interface that the training step knows, and what DDP and FSDP both need."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sockeye_like.core.protocols import Job, is_dummy_batch
from sockeye_like.storage.weights import Weights
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.optim.optimizers import OptimizerState
from sockeye_like.training.optim.options import OptimizerOptions
from sockeye_like.training.precision.modes import Precision

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


#: The types that --gradient-compression sends gradients in
COMPRESSED_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Parallelism(Protocol):
    """Every worker calls each method at the same point of the run, so any of them may use collectives."""

    @property
    def description(self) -> str | None:
        """A phrase for the log, or None if there is nothing to tell, as in a single process."""

    @property
    def is_replicated(self) -> bool:
        """Whether rank zero holds the whole state, and so can save it when the other workers are lost."""

    @property
    def mesh(self) -> "DeviceMesh | None":
        """The mesh over which the state's tensors are sharded, if they are."""

    def place(self, job: Job, precision: Precision) -> None:
        """Put the model on the workers' devices, with rank zero's weights. The optimizer is built afterward."""

    def release(self, has_failed: bool) -> None:
        """Give the model back at the end of the run. After a failure it must use no collective."""

    def wrap(self, module: nn.Module) -> nn.Module:
        """Returns what training calls in place of `module`, which already has its precision and its trace."""

    def abandon_update(self) -> None:
        """Forget passes that may have broken off anywhere. `wrap` is then called again."""

    def backward_pass(self, synchronize: bool) -> AbstractContextManager[None]:
        """Wraps one batch's forward and backward pass.

        Gradients accumulate locally. After a pass with `synchronize`, they are the mean over the workers.
        """

    def backward(self, loss: Tensor, synchronize: bool) -> None:
        """Call it within `backward_pass`. Parameters that a whole update has skipped get no gradient."""

    def seconds_waited(self) -> float:
        """How long this worker waited for the others in the last update. A GPU must have finished its passes."""

    def clip_gradients(self, parameters: Sequence[Tensor], options: OptimizerOptions) -> Tensor:
        """Returns the norm of the whole gradient before clipping, which must be the same on every worker."""

    def whole_on_rank_zero(self) -> AbstractContextManager[None]:
        """While it lasts, rank zero's model is whole and can be called without the other workers."""

    def local_weights(self, model: nn.Module, copy: bool) -> Weights:
        """The part of the state dict that this worker is to save. Without `copy`, it may share the model's memory."""

    def gathered(self, weights: Weights) -> Weights:
        """Joins local weights into the whole state dict, on rank zero's CPU. Other ranks may get an empty one."""

    def load_weights(self, model: nn.Module, weights: Weights) -> None:
        """`weights` are each worker's local weights, or whole on rank zero."""

    def optimizer_state(self, optimizer: Optimizer) -> OptimizerState:
        """The part that this worker is to save, which may share the optimizer's memory."""

    def load_optimizer_state(self, optimizer: Optimizer, state: OptimizerState) -> None:
        """The reverse of `optimizer_state`. The optimizer may adopt the tensors of `state`, and change them."""


class ParameterUse:
    """Finds the parameters that no batch of an update has used. As in a single process, they must get no gradient.

    With a gradient of zero, momentum and weight decay would still move them.
    """

    def __init__(self, parameters: Iterable[Tensor], workers: Workers) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._workers = workers
        self._used = set[Tensor]()

    def backward(self, loss: Tensor, leaves: Mapping[Tensor, Tensor]) -> list[Tensor]:
        """`leaves` has the tensor that stands for each parameter in the graph. Returns the parameters not reached."""
        reached = set[Tensor]()

        def note(parameter: Tensor, gradient: Tensor | None) -> None:
            reached.add(parameter)
            if gradient is not None and not is_dummy_batch():
                self._used.add(parameter)

        with contextlib.ExitStack() as hooks:
            for parameter, leaf in leaves.items():
                hooks.enter_context(leaf.register_hook(functools.partial(note, parameter)))
            loss.backward()
        return [parameter for parameter in self.parameters if parameter not in reached]

    def unused_everywhere(self) -> set[Tensor]:
        """Every worker calls this at the end of an update."""
        users = self._workers.gather_numbers([parameter in self._used for parameter in self.parameters]).sum(0).tolist()
        self._used.clear()
        return {parameter for parameter, count in zip(self.parameters, users, strict=True) if not count}
