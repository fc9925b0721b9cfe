"""The output layer and cross-entropy in slices of rows, so that tokens x vocabulary logits never exist at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sockeye_like.core.protocols import Loss, expected_gradient
from sockeye_like.losses.sampled_softmax import ClassSampler
from sockeye_like.nn.fast_paths import for_many_products, is_plain_linear, mkl_is_slow, product, product_type

#: Bytes of logits in one slice: on a CPU few enough to stay near the cache, on a GPU enough to keep it busy.
_CPU_SLICE, _GPU_SLICE = 2**23, 2**29
_LEAST_ROWS = 128
#: From this width of the hidden states on, a model counts as wide.
_WIDE = 512
#: A GPU's fast products need sizes that are multiples of 8, and are fastest at multiples of this.
_ALIGNMENT = 64
#: As a bias, it leaves a class no probability. Unlike infinity, it can be subtracted from itself.
_NEVER = -1e4


@dataclass(frozen=True)
class Smoothing:
    amount: float = 0.0
    #: Spread `amount` over the wrong labels alone, not over all of them.
    spare_the_label: bool = False

    def on_each(self, classes: int) -> float:
        return self.amount / (classes - 1 if self.spare_the_label else classes)


@dataclass(frozen=True)
class SoftTargets:
    """The mean prediction of teachers, which takes this `share` of each target distribution."""

    share: float
    #: For each teacher: its hidden state for each label, and its output layer
    predictors: Sequence[tuple[Tensor, nn.Module]]

    def probabilities(self, rows: slice, dtype: torch.dtype) -> Tensor:
        first, *others = (layer(hidden[rows]).softmax(1, dtype=dtype) for hidden, layer in self.predictors)
        mean: Tensor = sum(others, first).div_(len(self.predictors)) if others else first
        return mean

    def doubled(self) -> "SoftTargets":
        pairs = [(hidden[:, None].expand(-1, 2, -1).flatten(0, 1), layer) for hidden, layer in self.predictors]
        return SoftTargets(self.share, pairs)


class CappedLinear(nn.Linear):
    """Gemma 2's output layer, whose logits stay within a `cap`."""

    cap: float

    def forward(self, hidden: Tensor) -> Tensor:
        return (super().forward(hidden.to(product_type(self.weight))).float() / self.cap).tanh() * self.cap


class _Classes(NamedTuple):
    """What the rows of an output layer stand for, where that is not one class each."""

    total: int
    #: For each row: 1 if it may be a label, more if it is a sample, and 0 if it is padding
    counts: Tensor


def output_layer_loss(
    hidden: Tensor,
    layer: nn.Module,
    labels: Tensor,
    smoothing: Smoothing,
    r_drop: float = 0.0,
    soft: SoftTargets | None = None,
    sampler: ClassSampler | None = None,
) -> Loss:
    """The loss of ``layer(hidden)``. The other arguments are those of `sliced_cross_entropy`.

    With a `sampler`, the softmax is over the classes that it draws.
    """
    if isinstance(layer, CappedLinear) and not (r_drop or soft):

        def sums(states: Tensor, ids: Tensor) -> Tensor:
            loss = _loss_of_logits(layer(states), ids, smoothing, 0.0, None)
            return torch.stack([part.float() for part in (loss.total, loss.nll, loss.correct) if part is not None])

        total, nll, *correct = torch.stack(_in_slices(sums, hidden, layer, labels)).sum(0)
        return Loss(total, len(labels), nll.detach(), *correct)
    if not (isinstance(layer, nn.Linear) and is_plain_linear(layer)):
        # Slicing reads the weight, and would skip an adapter.
        return _loss_of_logits(layer(hidden), labels, smoothing, r_drop, soft)
    weight, bias, classes = layer.weight, _bias_of(layer.weight, layer.bias), None
    if sampler:
        ids, labels, counts = sampler.draw(labels)
        classes = _Classes(len(weight), counts)
        weight, bias = weight.index_select(0, ids), bias.index_select(0, ids)
    elif not (weight.is_cpu or soft) and len(weight) % 8:
        classes = _Classes(len(weight), _aligned(bias.new_ones(len(weight), dtype=torch.float32)))
        weight, bias = _aligned(weight), _aligned(bias)
    return sliced_cross_entropy(hidden, weight, bias, labels, smoothing, r_drop, soft, classes=classes)


def label_log_probabilities(hidden: Tensor, layer: nn.Module, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For a loss that is no sum over the labels. Also tells which labels the model ranks first."""

    def of_slice(states: Tensor, ids: Tensor) -> Tensor:
        logits = layer(states.to(product_type(next(layer.parameters())))).float()
        return torch.stack((-nn.functional.cross_entropy(logits, ids, reduction="none"), logits.argmax(1) == ids))

    values, is_first = torch.cat(_in_slices(of_slice, hidden, layer, labels), 1)
    return values, is_first.detach()


def _in_slices(
    function: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, layer: nn.Module, labels: Tensor
) -> list[Tensor]:
    """Each slice's logits are dropped, and made again in the backward pass."""
    classes, width = max(map(len, layer.parameters())), hidden.size(1)
    rows = max(_LEAST_ROWS, (_CPU_SLICE if hidden.is_cpu else _GPU_SLICE) // (4 * classes), min(width, _WIDE))
    slices = zip(hidden.split(rows), labels.split(rows), strict=True)
    return [checkpoint(function, *parts, use_reentrant=False) for parts in slices]


def masked_output_layer_loss(
    hidden: Tensor, layer: nn.Module, labels: Tensor, smoothing: Smoothing, r_drop: float = 0.0
) -> Loss:
    """`output_layer_loss` for torch.compile, which fuses the passes over the logits. Labels of -1 are padding."""
    if not (isinstance(layer, nn.Linear) and is_plain_linear(layer)):
        return _loss_of_logits(layer(hidden), labels, smoothing, r_drop, None)
    # Apex hands on a half-precision model's states in float32.
    logits = nn.functional.linear(hidden.to(product_type(layer.weight)), _aligned(layer.weight))
    logits = logits[:, : layer.out_features].float()
    return _loss_of_logits(logits if layer.bias is None else logits + layer.bias, labels, smoothing, r_drop, None)


def _aligned(rows: Tensor) -> Tensor:
    missing = -len(rows) % _ALIGNMENT
    return nn.functional.pad(rows, (0, 0) * (rows.ndim - 1) + (0, missing)) if missing else rows


def _bias_of(weight: Tensor, bias: Tensor | None) -> Tensor:
    """Zeros cost next to nothing beside the products, and keep the slices to one code path."""
    return weight.new_zeros(len(weight)) if bias is None else bias


def sliced_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    smoothing: Smoothing,
    r_drop: float = 0.0,
    soft: SoftTargets | None = None,
    slice_rows: int | None = None,
    classes: _Classes | None = None,
) -> Loss:
    """The loss of ``hidden @ weight.T + bias``, summed over the rows of `hidden`. None of them is padding.

    With `r_drop` (Liang et al., 2021), `hidden` has two adjacent rows for each label, from different dropout masks.
    The loss is then half of: their two cross-entropies, and `r_drop` times the mean of their two KL divergences.
    """
    device, count = hidden.device.type, len(labels)
    if r_drop:
        labels, soft = labels[:, None].expand(-1, 2).flatten(), soft and soft.doubled()
    row_bytes = len(weight) * (2 if product_type(weight) == torch.bfloat16 else 4)
    fitting = (_CPU_SLICE if device == "cpu" else _GPU_SLICE) // row_bytes // 32 * 32
    # Each slice adds to all of the weight's gradient, which costs more than the slice itself if that is the smaller.
    rows = slice_rows or max(_LEAST_ROWS, fitting, min(weight.size(1), _WIDE))
    floor = smoothing.on_each(classes.total if classes else len(weight)) * (1 - soft.share if soft else 1)
    slices, bias = _Slices(labels, floor, soft, r_drop, rows, product_type(weight), classes), _bias_of(weight, bias)
    with torch.autocast(device, enabled=False):
        if torch.is_grad_enabled():
            (total, nll), correct = _WithGradients.apply(hidden, weight, bias, slices), None
        else:
            total, nll, correct = slices.run(hidden, weight, bias, None)
    return Loss(total / 2, count, nll / 2) if r_drop else Loss(total, count, nll, correct)


def _loss_of_logits(
    logits: Tensor, labels: Tensor, smoothing: Smoothing, r_drop: float, soft: SoftTargets | None
) -> Loss:
    copies, floor = 2 if r_drop else 1, smoothing.on_each(logits.size(1))
    scores, each = logits.float().log_softmax(1), labels.repeat_interleave(copies)
    nll, is_real = nn.functional.nll_loss(scores, each, reduction="sum", ignore_index=-1), each >= 0
    total = (1 - floor * logits.size(1)) * nll - floor * (scores.sum(1) * is_real).sum()
    if soft:
        targets = (soft.doubled() if r_drop else soft).probabilities(slice(None), scores.dtype)
        total = total.lerp(-(targets * scores).sum(), soft.share)
    if r_drop:
        first, second = scores[0::2], scores[1::2]
        total = total + r_drop * (((first.exp() - second.exp()) * (first - second)).sum(1) * (labels >= 0)).sum() / 2
    correct = None if r_drop or torch.is_grad_enabled() else (scores.argmax(1) == labels).sum()
    return Loss(total / copies, len(labels), nll.detach() / copies, correct)


@dataclass(frozen=True)
class _Gradients:
    """The gradients of `scale` times the loss."""

    scale: float
    hidden: Tensor
    #: None for a frozen weight
    weight: Tensor | None
    bias: Tensor


@dataclass(frozen=True)
class _Slices:
    labels: Tensor
    #: The target distribution has this on every class, then the teachers' share, and all the rest on the label.
    floor: float
    soft: SoftTargets | None
    #: R-Drop's weight. Above 0 the rows come in pairs.
    alpha: float
    rows: int
    product_type: torch.dtype
    classes: _Classes | None

    @property
    def sum_type(self) -> torch.dtype:
        return torch.promote_types(self.product_type, torch.float32)

    @property
    def softmax_type(self) -> torch.dtype:
        """In float16 small probabilities would underflow. In bfloat16 a teacher's would cancel the student's."""
        return torch.bfloat16 if self.product_type == torch.bfloat16 and not self.soft else self.sum_type

    def is_transposed(self, weight: Tensor) -> bool:
        """Whether the weight's gradient is made transposed, so that `product` need not transpose the logits.

        In bfloat16 torch's product is as fast for a wide model, in any layout, and spares the way back.
        """
        return weight.is_cpu and mkl_is_slow() and not (self.product_type == torch.bfloat16 and weight.size(1) >= _WIDE)

    def run(
        self, hidden: Tensor, weight: Tensor, bias: Tensor, gradients: _Gradients | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # The smoothing term is linear in the logits, so it needs only these sums and no pass over them.
        hidden_sum, (total_classes, counts) = hidden.sum(0, dtype=self.sum_type), self.classes or (len(weight), None)
        if counts is None:
            weight_sum, bias_sum = weight.sum(0, dtype=self.sum_type), bias.sum(dtype=self.sum_type)
            counts = hidden_sum.new_ones(1)
        else:
            counts = counts.to(self.sum_type)
            weight_sum, bias_sum = (counts[:, None] * weight).sum(0), (counts * bias).sum()
            bias = bias + counts.log().clamp(min=_NEVER)
        hidden, weight, bias = (tensor.to(self.product_type) for tensor in (hidden, weight, bias))
        share, columns = self.soft.share if self.soft else 0.0, for_many_products(weight.t(), len(hidden))
        on_label = 1 - self.floor * total_classes - share
        label_logits, nll, correct, divergence, taught_logits = hidden.new_zeros(
            (5, len(hidden), 1), dtype=self.sum_type
        )
        for start in range(0, len(hidden), self.rows):
            rows = slice(start, start + self.rows)
            labels, logits = self.labels[rows, None], product(hidden[rows], columns, bias)
            label_logits[rows] = logits.gather(1, labels)
            taught = self.soft.probabilities(rows, self.softmax_type) if self.soft else None
            if taught is not None:
                taught_logits[rows] = (taught * logits).sum(1, keepdim=True)
            if gradients is None:
                correct[rows] = logits.argmax(1, keepdim=True) == labels
                nll[rows] = -logits.log_softmax(1, dtype=self.sum_type).gather(1, labels)
            if gradients is not None or self.alpha:
                error = logits.softmax(1, dtype=self.softmax_type)
                if gradients is not None:
                    at_labels = _at_labels(error, labels)
                    # A probability that underflows caps the reported loss at 87, and leaves the gradient right.
                    nll[rows] = -at_labels.clamp(min=torch.finfo(error.dtype).tiny).log()
                if self.alpha:
                    gaps = logits[0::2].to(error.dtype) - logits[1::2]
                    divergence[rows][0::2] = _add_divergence(error, gaps, self.alpha)
                del logits
                if gradients is not None:
                    _put_at_labels(error, labels, (_at_labels(error, labels) if self.alpha else at_labels) - on_label)
                    error = error if taught is None else error.sub_(taught, alpha=share)
                    self._add_gradients(gradients, rows, error, hidden, weight)
                # The next slice gets this memory, which is still in the cache.
                del error
        if gradients is not None:
            gradients.hidden.sub_(weight_sum, alpha=gradients.scale * self.floor)
            if gradients.weight is not None and self.floor:
                gradients.weight.sub_(counts[:, None] * hidden_sum, alpha=gradients.scale * self.floor)
            gradients.bias.sub_(counts, alpha=len(hidden) * gradients.scale * self.floor)
        log_norms = label_logits + nll
        on_all = total_classes * log_norms.sum() - (hidden_sum * weight_sum).sum() - len(hidden) * bias_sum
        total = on_label * nll.sum() + self.floor * on_all + self.alpha * divergence.sum()
        return total + share * (log_norms - taught_logits).sum() if share else total, nll.sum(), correct.sum()

    def _add_gradients(self, gradients: _Gradients, rows: slice, error: Tensor, hidden: Tensor, weight: Tensor) -> None:
        """`error` is the gradient of the slice's logits, without the floor."""
        error = error if gradients.scale == 1 else error.mul_(gradients.scale)
        gradients.bias.add_(error.sum(0))
        error = error.to(self.product_type)
        gradients.hidden[rows] = product(error, weight) if self.is_transposed(weight) else error @ weight
        if gradients.weight is None:
            return
        if self.is_transposed(weight):
            gradients.weight.t().add_(product(hidden[rows].t(), error))
        elif error.dtype == gradients.weight.dtype:
            gradients.weight.addmm_(error.t(), hidden[rows])
        else:
            _add_in_blocks(gradients.weight, error.t() @ hidden[rows])


def _at_labels(rows: Tensor, labels: Tensor) -> Tensor:
    """The entries at the labels, of rows that sum to 1. Near 1 they have the precision of float32."""
    entries = rows.gather(1, labels)
    if rows.dtype != torch.bfloat16:
        return entries
    # Just below 1, bfloat16 has steps of 0.004. Small numbers keep their precision, and torch sums them in float32.
    _put_at_labels(rows, labels, torch.zeros_like(entries))
    others = rows.sum(1, keepdim=True)
    _put_at_labels(rows, labels, entries)
    return torch.where(entries > 0.5, 1 - others.float(), entries)


def _put_at_labels(rows: Tensor, labels: Tensor, values: Tensor) -> None:
    # In bfloat16, a CPU's scatter would convert the whole slice and back.
    places = torch.arange(0, rows.numel(), rows.size(1), device=labels.device) + labels[:, 0]
    rows.view(-1).index_copy_(0, places, values[:, 0].to(rows.dtype))


def _add_in_blocks(total: Tensor, narrower: Tensor) -> None:
    """A CPU first copies an operand of another type, and a block of that copy stays in the cache."""
    rows = max(1, 2**17 // total.size(1)) if total.is_cpu else len(total)
    for block, addend in zip(total.split(rows), narrower.split(rows), strict=True):
        block.add_(addend)


def _add_divergence(probabilities: Tensor, gaps: Tensor, alpha: float) -> Tensor:
    """The mean of the two KL divergences in each pair of rows, p and q, whose logits differ by `gaps`.

    That is half the sum of (p - q) x gaps. The `probabilities` gain `alpha` times its gradient.
    """
    first, second, half = probabilities[0::2], probabilities[1::2], alpha / 2
    first_change, second_change = first * gaps, gaps.mul_(second)
    first_mean, second_mean = first_change.sum(1, keepdim=True), second_change.sum(1, keepdim=True)
    # Each change is small beside its probability, so it is completed before it is added.
    first_change.addcmul_(first, 1 - first_mean).sub_(second)
    second_change.addcmul_(second, -1 - second_mean).add_(first)
    first.add_(first_change, alpha=half)
    second.sub_(second_change, alpha=half)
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
        # Only float16 needs the loss scale so early. The backward pass could not divide by a dummy batch's 0.
        ctx.scale = (slices.product_type == torch.float16 and expected_gradient()) or 1.0
        total, nll, _ = slices.run(hidden, weight, bias, _Gradients(ctx.scale, *zeros))
        ctx.save_for_backward(*zeros)
        ctx.mark_non_differentiable(nll)
        return total, nll

    @staticmethod
    def backward(ctx: Any, incoming: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        correction = incoming / ctx.scale
        # A tied embedding's gradient is added next, which is several times slower across two layouts.
        return *(None if saved is None else saved.contiguous() * correction for saved in ctx.saved_tensors), None
