"""How the workers share one model. The training step knows only this interface; `ddp.py` and `fsdp.py` implement it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sockeye_like.core.protocols import Job
from sockeye_like.storage.weights import Weights
from sockeye_like.training.optim.options import OptimizerOptions

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from sockeye_like.training.precision.modes import Precision

#: What an optimizer keeps for each parameter, by the parameter's index in the optimizer
OptimizerState = dict[int, dict[str, Any]]
#: The types that --gradient-compression sends gradients in
COMPRESSED_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Parallelism(Protocol):
    """Every worker calls each method at the same point of the run, so any of them may use collectives."""

    @property
    def description(self) -> str | None:
        """For the log. None if there is nothing to tell, as in a single process."""

    @property
    def is_replicated(self) -> bool:
        """Whether the primary holds the whole state, and so can save it when the other workers are lost."""

    @property
    def mesh(self) -> "DeviceMesh | None":
        """Over which the state's tensors are sharded, if they are."""

    def place(self, job: Job, precision: "Precision") -> None:
        """Put the model on the workers' devices, with the primary's weights. The optimizer is built afterward."""

    def release(self, has_failed: bool) -> None:
        """At the end. After a failure it must use no collective."""

    def wrap(self, module: nn.Module, trial_pass: Callable[[nn.Module], None]) -> nn.Module:
        """Returns what training calls in place of `module`, which already has its precision and its trace.

        `trial_pass` runs a module forward and backward, and leaves no gradients.
        """

    def backward_pass(self, synchronize: bool) -> AbstractContextManager[None]:
        """Around one batch's forward and backward pass.

        Gradients accumulate locally. After a pass with `synchronize`, they are the mean over the workers.
        """

    def backward(self, loss: Tensor, synchronize: bool) -> None:
        """Within `backward_pass`. If the job may skip parameters, those that an update has not used get no gradient."""

    def seconds_waited(self) -> float:
        """How long this worker waited for the others in the last pass. A GPU must have finished that pass."""

    def clip_gradients(self, parameters: Sequence[Tensor], options: OptimizerOptions) -> Tensor:
        """Returns the norm of the whole gradient before clipping, which must be the same on every worker."""

    def whole_on_primary(self) -> AbstractContextManager[None]:
        """While it lasts, the primary's model is whole and can be called without the other workers."""

    def own_weights(self, model: nn.Module, copy: bool) -> Weights:
        """The part of the state dict that this worker is to save. Without `copy`, it may share the model's memory."""

    def gathered(self, weights: Weights) -> Weights:
        """From such parts: on the primary, the whole state dict on the CPU. The other workers may get an empty one."""

    def load_weights(self, model: nn.Module, weights: Weights) -> None:
        """`weights` are such parts, or whole on the primary."""

    def optimizer_state(self, optimizer: Optimizer) -> OptimizerState:
        """The part that this worker is to save, which may share the optimizer's memory."""

    def load_optimizer_state(self, optimizer: Optimizer, state: OptimizerState) -> None:
        """The reverse of `optimizer_state`. The optimizer may adopt the tensors of `state`, and change them."""


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """In the order of the indices in its state."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def clip_by(norm: Tensor, parameters: Sequence[Tensor], options: OptimizerOptions) -> None:
    """`norm` is that of the whole gradient."""
    threshold = options.gradient_clipping_threshold
    if threshold > 0 and options.gradient_clipping_type == "norm":
        nn.utils.clip_grads_with_norm_(parameters, threshold, norm)
    if threshold > 0 and options.gradient_clipping_type == "abs":
        nn.utils.clip_grad_value_(parameters, threshold)
