"""An attention decoder whose hypotheses CTC scores too (Watanabe et al., 2017). Class 0 is the blank."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sockeye_like.device import cuda
from sockeye_like.search.beam import Stepper

#: CTC scores only so many of the decoder's likeliest tokens, and the end symbol.
_CANDIDATES = 32
#: It is finite, since running sums of it are taken apart again.
_IMPOSSIBLE = -1e6


class JointCtc:
    """A token scores by how much it lowers CTC's probability that the text begins as the hypothesis does."""

    def __init__(self, decoder: Stepper, log_probabilities: Tensor, real: Tensor, weight: float, end: int) -> None:
        self._decoder, self._weight, self._end = decoder, weight, end
        #: (recordings, classes, frames). On padding the blank is certain.
        self._frames = log_probabilities.double().masked_fill(~real[:, :, None], _IMPOSSIBLE).mT.contiguous()
        self._frames[:, 0].masked_fill_(~real, 0)
        self._recording = torch.arange(len(real), device=real.device)
        #: (rows, frames + 1): the mass of a hypothesis after so many frames, ending in a blank or in its last label
        self._in_blank = torch.nn.functional.pad(self._frames[:, 0].cumsum(1), (1, 0))
        self._in_label = torch.full_like(self._in_blank, -torch.inf)
        self._begins = self._in_blank.new_zeros(len(real), 1)
        #: (rows, 1), or before the first step (rows, 0)
        self._last = self._recording.new_zeros(len(real), 0)

    def step(self, tokens: Tensor) -> Tensor:
        if self._last.numel():
            self._append(tokens[:, None])
        self._last, decoders = tokens[:, None], self._decoder.step(tokens)
        candidates = decoders.topk(min(_CANDIDATES, decoders.size(1))).indices
        begins = torch.full_like(decoders, -torch.inf, dtype=torch.float64)
        begins.scatter_(1, candidates, (self._before(candidates) + self._emissions(candidates)).logsumexp(2))
        begins[:, self._end] = torch.logaddexp(self._in_blank[:, -1], self._in_label[:, -1])
        return (1 - self._weight) * decoders + self._weight * (begins - self._begins).float()

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        self._decoder.select(rows, widths)
        kept = cuda.indices(rows, self._recording.device)
        self._recording, self._last = self._recording[kept], self._last[kept]
        self._in_blank, self._in_label = self._in_blank[kept], self._in_label[kept]

    def _emissions(self, labels: Tensor) -> Tensor:
        return self._frames[self._recording[:, None], labels]

    def _before(self, labels: Tensor) -> Tensor:
        """(rows, labels, frames): the mass after which each label may begin in each frame."""
        in_blank, in_label = self._in_blank[:, None, :-1], self._in_label[:, None, :-1]
        return torch.where((labels == self._last)[:, :, None], in_blank, torch.logaddexp(in_blank, in_label))

    def _append(self, labels: Tensor) -> None:
        before, emissions = self._before(labels)[:, 0], self._emissions(labels)[:, 0]
        self._begins = (before + emissions).logsumexp(1, keepdim=True)
        self._in_label = _staying(before, emissions)
        self._in_blank = _staying(self._in_label[:, :-1], self._frames[self._recording, 0])


def _staying(entering: Tensor, emissions: Tensor) -> Tensor:
    """Solves ``mass[t + 1] = logaddexp(mass[t], entering[t]) + emissions[t]`` without a loop."""
    totals = emissions.cumsum(1)
    mass = totals + (entering - (totals - emissions)).logcumsumexp(1)
    return torch.nn.functional.pad(mass, (1, 0), value=-torch.inf)
