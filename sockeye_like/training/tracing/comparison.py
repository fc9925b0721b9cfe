"""Whether a trace computes what its model does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.device import cuda
from sockeye_like.device.rng import restoring_buffers
from sockeye_like.device.torch_compat import tensors_in


class UnfaithfulTrace(Exception):
    """The graph would not compute what the model does."""


@dataclass(frozen=True)
class Pass:
    """Gradients count too: a trace may drop hooks, `no_grad` blocks and hand-written backward passes."""

    outputs: list[Tensor]
    gradients: list[Tensor]

    @classmethod
    def through(cls, forward: Callable[..., Any], model: nn.Module, inputs: Sequence[Tensor]) -> "Pass":
        """Each starts from the same random state, and so draws the same dropout masks."""
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        with cuda.restoring_random_state(one.device for one in inputs), restoring_buffers(model):
            outputs = tensors_in(forward(*(one.clone() for one in inputs)))
            total = sum(output.float().sin().mean() for output in outputs if output.requires_grad)
            gradients = torch.autograd.grad(total, weights, allow_unused=True) if isinstance(total, Tensor) else ()
            return cls([one.detach().clone() for one in outputs], [one for one in gradients if one is not None])

    def is_close_to(self, expected: "Pass") -> bool:
        # Gradients as one vector, since one that should be zero is all rounding error on a GPU.
        return (
            len(self.outputs) == len(expected.outputs)
            and all(_is_close([one], [other]) for one, other in zip(self.outputs, expected.outputs, strict=True))
            and _is_close(self.gradients, expected.gradients)
        )


def _is_close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    if [one.shape for one in found] != [one.shape for one in expected]:
        return False
    # On a CPU the same kernels give the same bits. A GPU adds up in any order, perhaps in half precision.
    tolerance = 1e-5 if all(one.is_cpu for one in found) else 2e-2
    error = size = 0.0
    for pair in zip(found, expected, strict=True):
        one, other = (tensor.to_dense().float().nan_to_num(0, 0, 0) for tensor in pair)
        error += float((one - other).norm()) ** 2
        size += float(other.norm()) ** 2
    return error <= tolerance**2 * size
