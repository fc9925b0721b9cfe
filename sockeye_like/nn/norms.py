"""LayerNorm, RMSNorm and batch norm, and the "add and norm" steps around a sublayer."""

import re

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sockeye_like.core.protocols import is_dummy_batch
from sockeye_like.nn.dropout import Dropout

_MOMENTUM = 0.1
_EPSILON = 1e-5
NORM_EPSILON = 1e-6


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.is_cpu and (weight := self.weight) is not None and _trains_in_half(weight):
            # The CPU's kernel sums the weights' gradients in the input's type, which in bfloat16 loses a tenth of them.
            bias = None if self.bias is None else self.bias.float()
            return torch.layer_norm(input.float(), self.normalized_shape, weight.float(), bias, self.eps).type_as(input)
        # For one step of decoding, the checks in torch's Python wrapper take a good part of the time.
        return torch.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RmsNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Autocast leaves this operation alone, and torch warns if the two types differ.
        return torch.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


#: The layer for each value of --transformer-norm. Each takes a size and an epsilon.
NORMS: dict[str, type[LayerNorm | RmsNorm]] = {"layer": LayerNorm, "rms": RmsNorm}


# It is a custom operator, because a trace cannot record a process group.
@torch.library.custom_op("sockeye_like::sum_over_workers", mutates_args=())
def _sum_over_workers(local: Tensor) -> Tensor:
    total = local.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


_sum_over_workers.register_fake(lambda local: local.new_empty(local.shape))
_sum_over_workers.register_autograd(lambda _, incoming: _sum_over_workers(incoming))


# A dummy batch adds nothing to the statistics, and so gets none of their gradient. A trace would freeze a branch.
@torch.library.custom_op("sockeye_like::zero_if_dummy_batch", mutates_args=())
def _zero_if_dummy_batch(sums: Tensor) -> Tensor:
    return sums.new_zeros(sums.shape) if is_dummy_batch() else sums.clone(memory_format=torch.contiguous_format)


_zero_if_dummy_batch.register_fake(lambda sums: sums.new_empty(sums.shape))
_zero_if_dummy_batch.register_autograd(lambda _, incoming: _zero_if_dummy_batch(incoming))


class MaskedBatchNorm(nn.Module):
    """Batch norm whose statistics leave out padding, and are taken over all workers."""

    synchronizes_buffers = True
    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, states: Tensor, real: Tensor) -> Tensor:
        """`states` are (rows, frames, size), and `real` is (rows, frames, 1)."""
        values, mean, variance = states.float(), self.mean, self.variance
        if self.training:
            kept = values * real
            sums = torch.stack([part.sum((0, 1)) for part in (real.expand_as(kept).float(), kept, kept * kept)])
            if dist.is_initialized():
                sums = _sum_over_workers(_zero_if_dummy_batch(sums))
            count, total, squares = sums.unbind()
            mean = total / count
            variance = (squares / count - mean * mean).clamp(min=0)
            self.mean.lerp_(mean.detach(), _MOMENTUM)
            self.variance.lerp_(variance.detach() * count.detach() / (count.detach() - 1).clamp(min=1), _MOMENTUM)
        return ((values - mean) * (variance + _EPSILON).rsqrt() * self.weight + self.bias).to(states.dtype)


class AddNorm(nn.Module):
    def __init__(self, steps: str, size: int, dropout: float, clamp: bool, norm: str = "layer") -> None:
        """With `clamp`, the input and the result of each step are clipped to the finite range of their type."""
        super().__init__()
        letters = "c".join(["", *steps, ""]) if clamp else steps
        # Dropout and the residual connection after it are one operation, unless a clamp (c) comes between them.
        self._steps, self._steps_without_dropout = re.findall("dr|.", letters), letters.replace("d", "")
        self.norm = NORMS[norm](size, NORM_EPSILON) if "n" in steps else None
        self.dropout = Dropout(dropout)

    def forward(self, states: Tensor, residual: Tensor | None = None) -> Tensor:
        for step in self._steps if self.training else self._steps_without_dropout:
            if step == "n" and self.norm is not None:
                states = self.norm(states)
            elif step == "r" and residual is not None:
                states = torch.add(residual, states)
            elif step == "dr":
                states = self.dropout(states, residual)
            elif step == "d":
                states = self.dropout(states)
            elif step == "c":
                limits = torch.finfo(states.dtype)
                states = states.clamp(limits.min, limits.max)
        return states


def _trains_in_half(weight: Tensor) -> bool:
    return weight.requires_grad and weight.dtype in (torch.bfloat16, torch.float16)
