"""CTC-CRF (Xiang and Ou, 2019): CTC weighted by a label n-gram, and normalized over all label sequences."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.device import cuda
from sockeye_like.losses.ctc import ctc_loss


class CtcCrf(nn.Module):
    """It takes the n-gram's automaton, in which state 0 is the start and label 0 the end.

    Each of those states becomes two, for paths that end in a blank and for those that end in its last label.
    """

    following: Tensor
    log_probabilities: Tensor
    emitted: Tensor
    ends: Tensor
    onward: Tensor
    back: Tensor
    by_class: Tensor

    def __init__(self, last: Tensor, following: Tensor, probabilities: Tensor) -> None:
        super().__init__()
        count, classes = following.shape
        in_blank, in_label = torch.arange(2 * count).view(2, count)
        state, label = probabilities.where(torch.arange(classes) > 0, 0).nonzero().unbind(1)
        reached, weight, differs = in_label[following[state, label]], probabilities[state, label], label != last[state]
        sources = torch.cat((in_blank, in_label, in_label, in_blank[state], in_label[state[differs]]))
        targets = torch.cat((in_blank, in_blank, in_label, reached, reached[differs]))
        weights = torch.cat((weight.new_ones(3 * count), weight, weight[differs]))
        emitted = torch.cat((torch.zeros_like(last), last))
        tables = {
            "following": following,
            "log_probabilities": probabilities.log(),
            "emitted": emitted,
            "ends": probabilities[:, :1].repeat(2, 1),
            "onward": _sparse(targets, sources, weights, (2 * count, 2 * count)),
            "back": _sparse(sources, targets, weights, (2 * count, 2 * count)),
            "by_class": _sparse(emitted, torch.arange(2 * count), weights.new_ones(2 * count), (classes, 2 * count)),
        }
        for name, table in tables.items():
            self.register_buffer(name, table)

    def forward(self, logits: Tensor, lengths: Tensor, labels: Tensor, label_counts: Tensor) -> tuple[Tensor, Tensor]:
        """Two sums over the rows: -log P(labels | audio), and CTC's loss. `labels` may have any padding.

        As for `ctc_loss`, give `lengths` and `label_counts` on the CPU. The automaton moves to where it is needed.
        """
        # In a deterministic run the sparse products go along, since cuSPARSE may add up in any order too.
        device = cuda.device_for_ctc(logits.device)
        nll, ctc = self.to(device)._losses(logits.to(device), lengths, labels.to(device), label_counts)
        return nll.to(logits.device), ctc.to(logits.device)

    def _losses(self, logits: Tensor, lengths: Tensor, labels: Tensor, label_counts: Tensor) -> tuple[Tensor, Tensor]:
        ctc = ctc_loss(logits, lengths, labels, label_counts)
        lengths, label_counts = cuda.send(lengths, logits.device), cuda.send(label_counts, logits.device)
        # Past its end a row is surely blank, which changes no sum.
        real = torch.arange(logits.size(1), device=logits.device) < lengths[:, None]
        blank = torch.arange(logits.size(2), device=logits.device) == 0
        frames = torch.where(real[:, :, None], logits.double().softmax(2), blank).permute(1, 2, 0).contiguous()
        normalizer: Tensor = _Normalizer.apply(frames, self)
        return ctc + (normalizer - self._log_weight(labels, label_counts)).to(ctc.dtype), ctc

    def _log_weight(self, labels: Tensor, label_counts: Tensor) -> Tensor:
        # The automaton's label 0 is the end, and must follow each row.
        real = torch.arange(labels.size(1), device=labels.device) < label_counts[:, None]
        labels, states = nn.functional.pad(labels.where(real, 0), (0, 1)), [torch.zeros_like(label_counts)]
        for column in labels.unbind(1)[:-1]:
            states.append(self.following[states[-1], column])
        counted = torch.arange(labels.size(1), device=labels.device) <= label_counts[:, None]
        return self.log_probabilities[torch.stack(states, 1), labels].where(counted, 0).sum()


class _Normalizer(torch.autograd.Function):
    """log Z of (frames, classes, rows) probabilities, by the forward-backward algorithm, rescaled at each frame."""

    @staticmethod
    def forward(ctx: Any, frames: Tensor, graph: CtcCrf) -> Tensor:
        mass = frames.new_zeros(len(graph.emitted), frames.size(2))
        mass[0] = 1
        arrivals, scales = [], []
        for frame in frames:
            arrivals.append(graph.onward @ mass)
            mass = arrivals[-1] * frame.index_select(0, graph.emitted)
            scales.append(mass.sum(0))
            mass /= scales[-1]
        ending = (mass * graph.ends).sum(0)
        if ctx.needs_input_grad[0]:
            rest, gradient = graph.ends / ending, torch.empty_like(frames)
            for time in reversed(range(len(frames))):
                rest = rest / scales[time]
                gradient[time] = graph.by_class @ arrivals.pop().mul_(rest)
                rest = graph.back @ rest.mul_(frames[time].index_select(0, graph.emitted))
            ctx.save_for_backward(gradient)
        return torch.stack([*scales, ending]).log().sum()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        return incoming * ctx.saved_tensors[0], None


def _sparse(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    order = (rows * shape[1] + columns).argsort()
    starts = nn.functional.pad(rows.bincount(minlength=shape[0]).cumsum(0), (1, 0))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        return torch.sparse_csr_tensor(starts.int(), columns[order].int(), values[order], shape, check_invariants=True)
