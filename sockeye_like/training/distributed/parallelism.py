"""How the workers share one model. The training step knows only this interface; `ddp.py` implements it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from sockeye_like.config.optimization import OptimizerOptions
from sockeye_like.runtime.weight_files import Weights

#: What an optimizer keeps for each parameter, by the parameter's index in the optimizer
OptimizerState = dict[int, dict[str, Any]]


class Parallelism(Protocol):
    """Every worker calls each method at the same point of the run, so any of them may use collectives."""

    @property
    def description(self) -> str | None:
        """For the log. None if there is nothing to tell, as in a single process."""

    @property
    def is_replicated(self) -> bool:
        """Whether the primary holds the whole state, and so can save it when the other workers are lost."""

    def place(self, model: nn.Module, is_same_everywhere: bool) -> None:
        """Put the model on the workers' devices, with the primary's weights. The optimizer is built afterward."""

    def wrap(self, module: nn.Module, trial_pass: Callable[[nn.Module], None]) -> nn.Module:
        """Returns what training calls in place of `module`, which already has its precision and its trace.

        `trial_pass` runs a module forward and backward, and leaves no gradients.
        """

    def backward_pass(self, synchronize: bool) -> AbstractContextManager[None]:
        """Around one batch's forward and backward pass.

        Gradients accumulate locally. After a pass with `synchronize`, they are the mean over the workers.
        """

    def seconds_waited(self) -> float:
        """How long this worker has waited for the others in the pass that has just synchronized."""

    def clip_gradients(self, parameters: Sequence[Tensor], options: OptimizerOptions) -> Tensor:
        """Returns the norm of the whole gradient before clipping, which must be the same on every worker."""

    def full_weights(self, model: nn.Module) -> Weights:
        """On the primary, the whole state dict on the CPU, which may share the model's memory.

        The other workers may get an empty one.
        """

    def load_full_weights(self, model: nn.Module, weights: Weights) -> None:
        """Give the primary's `weights` to every worker's model."""

    def optimizer_state(self, optimizer: Optimizer) -> OptimizerState:
        """The part that this worker is to save, which may share the optimizer's memory."""

    def load_optimizer_state(self, optimizer: Optimizer, state: OptimizerState) -> None:
        """The reverse of `optimizer_state`. The optimizer may adopt the tensors of `state`, and change them."""
