"""Batch normalisation over real frames only, and over all workers."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

_MOMENTUM = 0.1
_EPSILON = 1e-5


# An operator of its own, because a trace cannot record a process group.
@torch.library.custom_op("sockeye_like::sum_over_workers", mutates_args=())
def _sum_over_workers(own: Tensor) -> Tensor:
    total = own.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


_sum_over_workers.register_fake(lambda own: own.new_empty(own.shape))
_sum_over_workers.register_autograd(lambda _, incoming: _sum_over_workers(incoming))


class MaskedBatchNorm(nn.Module):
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
            count, total, squares = (_sum_over_workers(sums) if dist.is_initialized() else sums).unbind()
            mean = total / count
            variance = (squares / count - mean * mean).clamp(min=0)
            self.mean.lerp_(mean.detach(), _MOMENTUM)
            self.variance.lerp_(variance.detach() * count.detach() / (count.detach() - 1).clamp(min=1), _MOMENTUM)
        return ((values - mean) * (variance + _EPSILON).rsqrt() * self.weight + self.bias).to(states.dtype)
