"""The output layer and cross-entropy in slices of rows, so that tokens x vocabulary logits never exist at once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sockeye_like.protocols import Loss, expected_gradient

#: Logits in one slice: on a CPU few enough to stay near the cache, on a GPU enough to keep it busy.
_CPU_SLICE, _GPU_SLICE = 2**22, 2**27
_LEAST_ROWS = 128


@dataclass(frozen=True)
class Smoothing:
    amount: float = 0.0
    #: Spread `amount` over the wrong labels alone, not over all of them.
    spare_the_label: bool = False

    def on_each(self, classes: int) -> float:
        return self.amount / (classes - self.spare_the_label)


def sliced_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, smoothing: Smoothing, slice_rows: int | None = None
) -> Loss:
    """The loss of ``hidden @ weight.T + bias``, summed over the rows of `hidden`. None of them is padding."""
    device = hidden.device.type
    rows = slice_rows or max(_LEAST_ROWS, (_CPU_SLICE if device == "cpu" else _GPU_SLICE) // len(weight) // 32 * 32)
    product_type = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    slices = _Slices(labels, smoothing.on_each(len(weight)), rows, product_type)
    with torch.autocast(device, enabled=False):
        if torch.is_grad_enabled():
            total, nll = _WithGradients.apply(hidden, weight, bias, slices)
            return Loss(total, len(labels), nll)
        total, nll, correct = slices.run(hidden, weight, bias, None)
        return Loss(total, len(labels), nll, correct)


@dataclass(frozen=True)
class _Gradients:
    """The gradients of `scale` times the loss."""

    scale: float
    hidden: Tensor
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class _Slices:
    labels: Tensor
    #: The target distribution has this on every class, and all the rest on the label.
    floor: float
    rows: int
    product_type: torch.dtype

    @property
    def sum_type(self) -> torch.dtype:
        return torch.promote_types(self.product_type, torch.float32)

    def run(
        self, hidden: Tensor, weight: Tensor, bias: Tensor, gradients: _Gradients | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # The smoothing term is linear in the logits, so it needs only these sums and no pass over them.
        hidden_sum, weight_sum, bias_sum = (tensor.sum(0, dtype=self.sum_type) for tensor in (hidden, weight, bias))
        hidden, weight, bias = (tensor.to(self.product_type) for tensor in (hidden, weight, bias))
        on_label = 1 - self.floor * len(weight)
        log_norms, nll, correct = hidden.new_zeros((3, len(hidden), 1), dtype=self.sum_type)
        for start in range(0, len(hidden), self.rows):
            rows = slice(start, start + self.rows)
            labels = self.labels[rows, None]
            logits = torch.addmm(bias, hidden[rows], weight.t()).to(self.sum_type)
            if gradients is None:
                correct[rows] = logits.argmax(1, keepdim=True) == labels
            peaks, label_logits = logits.amax(1, keepdim=True), logits.gather(1, labels)
            norms = logits.sub_(peaks).exp_().sum(1, keepdim=True)
            log_norms[rows] = peaks + norms.log()
            nll[rows] = norms.log() + (peaks - label_logits)
            if gradients is not None:
                # Softmax minus the label's share of the target, in place.
                error = logits.mul_(gradients.scale / norms)
                error.scatter_add_(1, labels, torch.full_like(norms, -gradients.scale * on_label))
                gradients.bias.add_(error.sum(0))
                error = error.to(self.product_type)
                gradients.hidden[rows] = error @ weight
                if error.dtype == self.sum_type:
                    gradients.weight.addmm_(error.t(), hidden[rows])
                else:
                    gradients.weight.add_(error.t() @ hidden[rows])
        if gradients is not None:
            gradients.hidden.sub_(weight_sum, alpha=gradients.scale * self.floor)
            gradients.weight.sub_(hidden_sum, alpha=gradients.scale * self.floor)
            gradients.bias.sub_(len(hidden) * gradients.scale * self.floor)
        on_all = len(weight) * log_norms.sum() - (hidden_sum * weight_sum).sum() - len(hidden) * bias_sum
        return on_label * nll.sum() + self.floor * on_all, nll.sum(), correct.sum()


class _WithGradients(torch.autograd.Function):
    """Makes the gradients while each slice's logits are at hand, and hands them to autograd later."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, slices: _Slices) -> tuple[Tensor, Tensor]:
        zeros = [torch.zeros_like(tensor, dtype=slices.sum_type) for tensor in (hidden, weight, bias)]
        # A batch of zero weight expects a gradient of 0, which the backward pass could not divide by.
        ctx.scale = expected_gradient() or 1.0
        total, nll, _ = slices.run(hidden, weight, bias, _Gradients(ctx.scale, *zeros))
        ctx.save_for_backward(*zeros)
        ctx.mark_non_differentiable(nll)
        return total, nll

    @staticmethod
    def backward(ctx: Any, incoming: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        correction = incoming / ctx.scale
        return *(gradient * correction for gradient in ctx.saved_tensors), None
