"""Picking next tokens from rows of log-probabilities: the likeliest ones, or by chance."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

_LEAST_COLUMNS_TO_FOLD = 1024


def likeliest(log_probabilities: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """``topk`` of each row. On a CPU that is slow and a maximum fast, so most columns are ruled out by maxima."""
    rows, columns = log_probabilities.shape
    depth, offsets = _folding(columns)
    groups = columns // depth
    if not log_probabilities.is_cpu or columns < _LEAST_COLUMNS_TO_FOLD or depth == 1 or groups <= count:
        return log_probabilities.topk(min(count, columns))
    # The best tokens lie in the groups with the best maxima.
    best_groups = log_probabilities.view(rows, depth, groups).amax(1).topk(count).indices
    members = (best_groups[:, :, None] + offsets).flatten(1)
    values, places = log_probabilities.gather(1, members).topk(count)
    return values, members.gather(1, places)


@functools.lru_cache(maxsize=8)
def _folding(columns: int) -> tuple[int, Tensor]:
    """How many columns make a group, and their distances from its first."""
    depth = next(depth for depth in range(32, 0, -1) if columns % depth == 0)
    return depth, torch.arange(0, columns, columns // depth, device="cpu")


@dataclass(frozen=True)
class Sampling:
    #: Draw among this many of the likeliest tokens; 0 means all
    top_n: int = 0
    temperature: float = 1.0
    #: Of those, among the fewest likeliest that hold this much probability
    top_p: float = 1.0

    def draw(self, log_probabilities: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """One token for each of the (rows, draws) numbers in [0, 1), with its own untempered log-probability."""
        values, tokens = log_probabilities, None
        if self.top_n or self.top_p < 1:
            values, tokens = likeliest(log_probabilities, self.top_n or log_probabilities.shape[1])
        weights = (values.double() / self.temperature).softmax(1)
        if self.top_p < 1:
            weights = weights.masked_fill(weights.cumsum(1) - weights >= self.top_p, 0)
        totals = weights.cumsum(1)
        places = torch.searchsorted(totals, uniforms * totals[:, -1:], right=True).clamp(max=totals.shape[1] - 1)
        return values.gather(1, places), places if tokens is None else tokens.gather(1, places)
