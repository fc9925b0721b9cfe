"""The transducer's loss, with class 0 as the blank. The joint's logits exist only a slice at a time."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

#: The logits or hidden values in one slice
_CPU_SLICE, _GPU_SLICE = 2**20, 2**26


def transducer_loss(
    frames: Tensor,
    lengths: Tensor,
    predictions: Tensor,
    labels: Tensor,
    label_counts: Tensor,
    output: nn.Linear,
    slice_cells: int | None = None,
) -> Tensor:
    """The sum over the rows, for the logits ``output(tanh(frame + prediction))``.

    `frames` are (rows, T, size), `predictions` (rows, U + 1, size) and `labels` (rows, U).
    """
    (rows, times, _), places = frames.shape, predictions.size(1)
    in_time = torch.arange(times, device=frames.device) < lengths[:, None]
    in_text = torch.arange(places, device=frames.device) <= label_counts[:, None]
    # Only real cells are computed, which in a batch of mixed lengths are far fewer than all.
    row, place, time = (in_text[:, :, None] & in_time[:, None, :]).nonzero(as_tuple=True)
    size = slice_cells or max(1, (_CPU_SLICE if frames.is_cpu else _GPU_SLICE) // max(output.weight.shape))
    tables = frames.flatten(0, 1), predictions.flatten(0, 1), nn.functional.pad(labels, (0, 1)).flatten()
    slices = [
        checkpoint(_joint, output, *tables, *cells, use_reentrant=False, preserve_rng_state=False)
        for cells in zip((row * times + time).split(size), (row * places + place).split(size), strict=True)
    ]
    lattice = frames.new_zeros((rows, places, times, 2), dtype=torch.float64)
    blanks, emissions = lattice.index_put((row, place, time), torch.cat(slices).double()).unbind(3)
    ends = torch.arange(rows, device=frames.device), label_counts, lengths - 1
    return -(_arrivals(blanks, emissions) + blanks)[ends].sum().to(slices[0].dtype)


def _joint(
    output: nn.Linear, frames: Tensor, predictions: Tensor, labels: Tensor, at_frame: Tensor, at_label: Tensor
) -> Tensor:
    """(cells, 2): the log-probabilities of the blank and of the next label."""
    hidden = (frames.index_select(0, at_frame) + predictions.index_select(0, at_label)).tanh()
    logits = output(hidden.to(output.weight.dtype))
    wanted = nn.functional.pad(labels.index_select(0, at_label)[:, None], (1, 0))
    picked: Tensor = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32)).gather(1, wanted)
    return picked


def _arrivals(blanks: Tensor, emissions: Tensor) -> Tensor:
    """The log-probability of reaching each cell of (rows, U + 1, T).

    Along time the recursion only adds blanks, so it is a running sum, and the loop is over the labels alone.
    """
    waits = (blanks.cumsum(2) - blanks).unbind(1)
    arrivals = [waits[0]]
    for waited, emission in zip(waits[1:], emissions.unbind(1), strict=False):
        arrivals.append(waited + (arrivals[-1] + emission - waited).logcumsumexp(1))
    return torch.stack(arrivals, 1)
