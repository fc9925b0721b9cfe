"""The output layer and cross-entropy in slices of rows, so that tokens x vocabulary logits never exist at once."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.core.protocols import Loss, expected_gradient
from sockeye_like.nn.fast_paths import is_plain_linear
from sockeye_like.nn.products import product, product_type

#: Logits in one slice: on a CPU few enough to stay near the cache, on a GPU enough to keep it busy.
_CPU_SLICE, _GPU_SLICE = 2**21, 2**27
_LEAST_ROWS = 128
#: A width of the hidden states
_WIDE = 512
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Smoothing:
    amount: float = 0.0
    #: Spread `amount` over the wrong labels alone, not over all of them.
    spare_the_label: bool = False

    def on_each(self, classes: int) -> float:
        return self.amount / (classes - 1 if self.spare_the_label else classes)


def output_layer_loss(
    hidden: Tensor, layer: nn.Module, labels: Tensor, smoothing: Smoothing, r_drop: float = 0.0
) -> Loss:
    """The loss of ``layer(hidden)``. With `r_drop`, `hidden` and the loss are as in `r_drop_loss`."""
    if not (isinstance(layer, nn.Linear) and is_plain_linear(layer)):
        # Slicing reads the weight, and would skip an adapter.
        return _loss_of_logits(layer(hidden), labels, smoothing, r_drop)
    if r_drop:
        return r_drop_loss(hidden, layer.weight, layer.bias, labels, smoothing, r_drop)
    return sliced_cross_entropy(hidden, layer.weight, layer.bias, labels, smoothing)


def _loss_of_logits(logits: Tensor, labels: Tensor, smoothing: Smoothing, r_drop: float) -> Loss:
    copies, floor = 2 if r_drop else 1, smoothing.on_each(logits.size(1))
    scores, each = logits.float().log_softmax(1), labels.repeat_interleave(copies)
    nll = nn.functional.nll_loss(scores, each, reduction="sum")
    total = (1 - floor * logits.size(1)) * nll - floor * scores.sum()
    if r_drop:
        first, second = scores[0::2], scores[1::2]
        total = total + r_drop * ((first.exp() - second.exp()) * (first - second)).sum() / 2
    correct = None if r_drop or torch.is_grad_enabled() else (scores.argmax(1) == labels).sum()
    return Loss(total / copies, len(labels), nll.detach() / copies, correct)


def sliced_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    smoothing: Smoothing,
    slice_rows: int | None = None,
) -> Loss:
    """The loss of ``hidden @ weight.T + bias``, summed over the rows of `hidden`. None of them is padding."""
    return _loss(hidden, weight, bias, labels, smoothing, 0.0, slice_rows)


def r_drop_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    smoothing: Smoothing,
    alpha: float,
    slice_rows: int | None = None,
) -> Loss:
    """R-Drop (Liang et al., 2021). `hidden` has two adjacent rows for each label, from different dropout masks.

    The loss is half of: their two cross-entropies, and `alpha` times the mean of their two KL divergences.
    """
    both = _loss(hidden, weight, bias, labels[:, None].expand(-1, 2).flatten(), smoothing, alpha, slice_rows)
    return Loss(both.total / 2, len(labels), None if both.nll is None else both.nll / 2)


def _loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    smoothing: Smoothing,
    alpha: float,
    slice_rows: int | None,
) -> Loss:
    device = hidden.device.type
    if bias is None:
        # Zeros cost next to nothing beside the products, and keep the slices to one code path.
        bias = weight.new_zeros(len(weight))
    fitting = (_CPU_SLICE if device == "cpu" else _GPU_SLICE) // len(weight) // 32 * 32
    # Each slice adds to all of the weight's gradient, which costs more than the slice itself if that is the smaller.
    rows = slice_rows or max(_LEAST_ROWS, fitting, min(weight.size(1), _WIDE))
    slices = _Slices(labels, smoothing.on_each(len(weight)), alpha, rows, product_type(weight))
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
    #: None where it is frozen
    weight: Tensor | None
    bias: Tensor


@dataclass(frozen=True)
class _Slices:
    labels: Tensor
    #: The target distribution has this on every class, and all the rest on the label.
    floor: float
    #: R-Drop's weight. Above 0 the rows come in pairs.
    alpha: float
    rows: int
    product_type: torch.dtype

    @property
    def sum_type(self) -> torch.dtype:
        return torch.promote_types(self.product_type, torch.float32)

    def is_transposed(self, weight: Tensor) -> bool:
        """Whether the weight's gradient is made transposed, so that `product` need not transpose the logits.

        In bfloat16 torch's own product is as fast for a wide model, in any layout, and spares the way back.
        """
        return not (self.product_type == torch.bfloat16 and weight.size(1) >= _WIDE)

    def run(
        self, hidden: Tensor, weight: Tensor, bias: Tensor, gradients: _Gradients | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # The smoothing term is linear in the logits, so it needs only these sums and no pass over them.
        hidden_sum, weight_sum, bias_sum = (tensor.sum(0, dtype=self.sum_type) for tensor in (hidden, weight, bias))
        hidden, weight, bias = (tensor.to(self.product_type) for tensor in (hidden, weight, bias))
        on_label = 1 - self.floor * len(weight)
        log_norms, nll, correct, divergence = hidden.new_zeros((4, len(hidden), 1), dtype=self.sum_type)
        for start in range(0, len(hidden), self.rows):
            rows = slice(start, start + self.rows)
            labels = self.labels[rows, None]
            logits = product(hidden[rows], weight.t(), bias).to(self.sum_type)
            if gradients is None:
                correct[rows] = logits.argmax(1, keepdim=True) == labels
            peaks, label_logits = logits.amax(1, keepdim=True), logits.gather(1, labels)
            gaps = logits[0::2] - logits[1::2] if self.alpha else None
            # On some CPUs exp2 is four times as fast as exp.
            norms = torch.add(peaks * -_LOG2_E, logits, alpha=_LOG2_E, out=logits).exp2_().sum(1, keepdim=True)
            log_norms[rows] = peaks + norms.log()
            nll[rows] = norms.log() + (peaks - label_logits)
            if gaps is not None:
                divergence[rows][0::2] = _add_divergence(logits, norms, gaps, self.alpha)
            if gradients is not None:
                # Softmax minus the label's share of the target, in place.
                error = logits.mul_(gradients.scale / norms)
                error.scatter_add_(1, labels, torch.full_like(norms, -gradients.scale * on_label))
                gradients.bias.add_(error.sum(0))
                error = error.to(self.product_type)
                gradients.hidden[rows] = product(error, weight) if self.is_transposed(weight) else error @ weight
                if gradients.weight is not None and self.is_transposed(weight):
                    gradients.weight.t().add_(product(hidden[rows].t(), error))
                elif gradients.weight is not None:
                    _add_in_blocks(gradients.weight, error.t() @ hidden[rows])
                del error
            # The next slice gets this memory, which is still in the cache.
            del logits
        if gradients is not None:
            gradients.hidden.sub_(weight_sum, alpha=gradients.scale * self.floor)
            if gradients.weight is not None and self.floor:
                gradients.weight.sub_(hidden_sum, alpha=gradients.scale * self.floor)
            gradients.bias.sub_(len(hidden) * gradients.scale * self.floor)
        on_all = len(weight) * log_norms.sum() - (hidden_sum * weight_sum).sum() - len(hidden) * bias_sum
        return on_label * nll.sum() + self.floor * on_all + self.alpha * divergence.sum(), nll.sum(), correct.sum()


def _add_in_blocks(total: Tensor, narrower: Tensor) -> None:
    """A CPU first copies an operand of another type, and a block of that copy stays in the cache."""
    rows = max(1, 2**18 // total.size(1)) if total.is_cpu else len(total)
    for block, own in zip(total.split(rows), narrower.split(rows), strict=True):
        block.add_(own)


def _add_divergence(masses: Tensor, norms: Tensor, gaps: Tensor, alpha: float) -> Tensor:
    """The mean of the two KL divergences in each pair of rows, p and q, whose logits differ by `gaps`.

    That is half the sum of (p - q) x gaps. `masses` are the probabilities times `norms`, and gain `alpha` times its
    gradient on that same scale.
    """
    first, second, first_norms, second_norms, half = masses[0::2], masses[1::2], norms[0::2], norms[1::2], alpha / 2
    first_change, second_change = first * gaps, gaps.mul_(second)
    first_mean = first_change.sum(1, keepdim=True) / first_norms
    second_mean = second_change.sum(1, keepdim=True) / second_norms
    first_change.addcmul_(second, first_norms / second_norms, value=-1)
    second_change.addcmul_(first, second_norms / first_norms)
    first.mul_(1 + half * (1 - first_mean)).add_(first_change, alpha=half)
    second.mul_(1 + half * (1 + second_mean)).sub_(second_change, alpha=half)
    return (first_mean - second_mean) / 2


class _WithGradients(torch.autograd.Function):
    """Makes the gradients while each slice's logits are at hand, and hands them to autograd later."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, slices: _Slices) -> tuple[Tensor, Tensor]:
        def zeros_like(tensor: Tensor) -> Tensor:
            return tensor.new_zeros(tensor.shape, dtype=slices.sum_type)

        of_weight = None
        if weight.requires_grad:
            of_weight = zeros_like(weight.t()).t() if slices.is_transposed(weight) else zeros_like(weight)
        zeros = zeros_like(hidden), of_weight, zeros_like(bias)
        # A batch of zero weight expects a gradient of 0, which the backward pass could not divide by.
        ctx.scale = expected_gradient() or 1.0
        total, nll, _ = slices.run(hidden, weight, bias, _Gradients(ctx.scale, *zeros))
        ctx.save_for_backward(*zeros)
        ctx.mark_non_differentiable(nll)
        return total, nll

    @staticmethod
    def backward(ctx: Any, incoming: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        correction = incoming / ctx.scale
        return *(None if gradient is None else gradient * correction for gradient in ctx.saved_tensors), None
