"""The transducer's loss, with class 0 as the blank. The joint's logits exist only a slice at a time."""

from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.device import cuda
from sockeye_like.nn.fast_paths import TrainingLinear, product_type

#: The number of logits or hidden values in one slice
_CPU_SLICE, _GPU_SLICE = 2**20, 2**26


def transducer_losses(
    frames: Tensor,
    lengths: Tensor,
    predictions: Tensor,
    labels: Tensor,
    label_counts: Tensor,
    output: nn.Linear,
    slice_cells: int | None = None,
) -> Tensor:
    """The loss of each row, for the logits ``output(tanh(frame + prediction))``.

    `frames` are (rows, T, size), `predictions` (rows, U + 1, size) and `labels` (rows, U). With `lengths` and
    `label_counts` on the CPU, the host never waits for a GPU.
    """
    if type(output) not in (nn.Linear, TrainingLinear):
        raise UserError("The transducer loss reads its output layer's weight, so that layer cannot have an adapter.")
    (rows, times, _), places = frames.shape, predictions.size(1)
    cell_count = int((lengths * (label_counts + 1)).sum())
    lengths, label_counts = cuda.send(lengths, frames.device), cuda.send(label_counts, frames.device)
    in_time = torch.arange(times, device=frames.device) < lengths[:, None]
    in_text = torch.arange(places, device=frames.device) <= label_counts[:, None]
    # Only real cells are computed, which in a batch of mixed lengths are far fewer than all.
    row, place, time = (in_text[:, :, None] & in_time[:, None, :]).nonzero_static(size=cell_count).unbind(1)
    size = slice_cells or max(1, (_CPU_SLICE if frames.is_cpu else _GPU_SLICE) // max(output.weight.shape))
    cells = row * times + time, row * places + place, nn.functional.pad(labels, (0, 1))[row, place]
    dtype = product_type(output.weight)
    bias = output.weight.new_zeros(output.out_features) if output.bias is None else output.bias
    inputs = frames.flatten(0, 1), predictions.flatten(0, 1), output.weight.to(dtype), bias.to(dtype)
    picked: Tensor = _SlicedJoint.apply(size, *cells, *inputs)
    lattice = frames.new_zeros((rows, places, times, 2), dtype=torch.float64)
    blanks, emissions = lattice.index_put((row, place, time), picked.double()).unbind(3)
    ends = torch.arange(rows, device=frames.device), label_counts, lengths - 1
    return -(_arrivals(blanks, emissions) + blanks)[ends].to(picked.dtype)


class _SlicedJoint(torch.autograd.Function):
    """It computes each slice again in the backward pass, and keeps nothing of any.

    torch's checkpointing leaves small objects behind for each slice, which keep the heap from reusing its room.
    """

    @staticmethod
    def forward(ctx: Any, size: int, *tensors: Tensor) -> Tensor:
        ctx.size = size
        ctx.save_for_backward(*tensors)
        *cells, frames, predictions, weight, bias = tensors
        picked = frames.new_empty((len(cells[0]), 2), dtype=_at_least_float32(weight))
        slices = (tensor.split(size) for tensor in (picked, *cells))
        for result, at_frame, at_label, labels in zip(*slices, strict=True):
            result.copy_(_joint(frames[at_frame] + predictions[at_label], weight, bias, labels))
        return picked

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        *cells, frames, predictions, weight, bias = (tensor.detach() for tensor in ctx.saved_tensors)
        sums = [torch.zeros_like(like, dtype=_at_least_float32(like)) for like in (frames, predictions, weight, bias)]
        slices = (tensor.split(ctx.size) for tensor in (incoming, *cells))
        for gradient, at_frame, at_label, labels in zip(*slices, strict=True):
            leaves = [tensor.requires_grad_() for tensor in (frames[at_frame] + predictions[at_label], weight, bias)]
            with torch.enable_grad():
                picked = _joint(leaves[0], weight, bias, labels)
                of_cells, of_weight, of_bias = torch.autograd.grad(picked, leaves, gradient)
            sums[0].index_add_(0, at_frame, of_cells.to(sums[0].dtype))
            sums[1].index_add_(0, at_label, of_cells.to(sums[1].dtype))
            sums[2] += of_weight
            sums[3] += of_bias
        return None, None, None, None, *sums


def _joint(summed: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    """(cells, 2): the log-probabilities of the blank and of the next label."""
    logits = nn.functional.linear(summed.tanh().to(weight.dtype), weight, bias)
    return logits.log_softmax(1, dtype=_at_least_float32(weight)).gather(1, nn.functional.pad(labels[:, None], (1, 0)))


def _at_least_float32(like: Tensor) -> torch.dtype:
    return torch.promote_types(like.dtype, torch.float32)


def _arrivals(blanks: Tensor, emissions: Tensor) -> Tensor:
    """The log-probability of reaching each cell of (rows, U + 1, T).

    Along time the recursion only adds blanks, so it is a running sum, and the loop is over the labels alone.
    """
    waits = (blanks.cumsum(2) - blanks).unbind(1)
    arrivals = [waits[0]]
    for waited, emission in zip(waits[1:], emissions.unbind(1), strict=False):
        arrivals.append(waited + (arrivals[-1] + emission - waited).logcumsumexp(1))
    return torch.stack(arrivals, 1)
