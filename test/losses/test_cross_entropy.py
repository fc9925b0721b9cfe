import math

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from sockeye_like.core.protocols import expecting_gradient
from sockeye_like.losses.cross_entropy import Smoothing, SoftTargets, output_layer_loss, sliced_cross_entropy
from sockeye_like.losses.sampled_softmax import ClassSampler
from test.helpers.tiny_models import Adapter


def problem(dtype=torch.float64, rows=23, classes=11):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((rows, 6), (classes, 6), (classes,))]
    return tensors, torch.randint(classes, (rows,))


@pytest.mark.parametrize("slice_rows", [1, 7, None])
@pytest.mark.parametrize("smoothing", [Smoothing(), Smoothing(0.1), Smoothing(0.3, spare_the_label=True)])
@pytest.mark.parametrize("announced", [1.0, 0.0, 512.0])
def test_it_equals_torchs(slice_rows, smoothing, announced):
    tensors, labels = problem()
    logits = functional.linear(*tensors)
    if smoothing.spare_the_label:
        targets = torch.full_like(logits, smoothing.amount / 10).scatter(1, labels[:, None], 1 - smoothing.amount)
        expected = functional.cross_entropy(logits, targets, reduction="sum")
    else:
        expected = functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing.amount)
    with expecting_gradient(announced):
        loss = sliced_cross_entropy(*tensors, labels, smoothing, slice_rows=slice_rows)
    with torch.no_grad():
        validated = sliced_cross_entropy(*tensors, labels, smoothing, slice_rows=slice_rows)
    torch.testing.assert_close([loss.total, validated.total], [expected, expected])
    torch.testing.assert_close(loss.nll, functional.cross_entropy(logits, labels, reduction="sum"))
    torch.testing.assert_close(torch.autograd.grad(3 * loss.total, tensors), torch.autograd.grad(3 * expected, tensors))
    assert (loss.count, validated.correct) == (23, (logits.argmax(1) == labels).sum())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_without_a_bias(dtype):
    (*tensors, _), labels = problem(dtype)
    expected = functional.cross_entropy(
        functional.linear(*tensors).double(), labels, reduction="sum", label_smoothing=0.1
    )
    total = sliced_cross_entropy(*tensors, None, labels, Smoothing(0.1), slice_rows=7).total.double()
    tolerance = 1e-9 if dtype == torch.float64 else 0.05
    results = [(loss, torch.autograd.grad(loss, tensors)) for loss in (total, expected)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("r_drop", [0.0, 3.0])
@pytest.mark.parametrize("smoothing", [Smoothing(0.1), Smoothing(0.3, spare_the_label=True)])
def test_an_adapter_on_the_output_layer_counts_as_its_merged_weight_would(smoothing, r_drop):
    (hidden, *_), labels = problem(torch.float32, rows=22)
    adapter, labels = Adapter(torch.nn.Linear(6, 11)), labels[:11] if r_drop else labels
    given = hidden, adapter.weight + adapter.up.weight @ adapter.down.weight, adapter.bias, labels, smoothing
    expected = sliced_cross_entropy(*given, r_drop)
    losses = output_layer_loss(hidden, adapter, labels, smoothing, r_drop), expected
    results = [
        (loss.total, loss.nll, loss.count, torch.autograd.grad(loss.total, adapter.up.weight)) for loss in losses
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    if not r_drop:
        with torch.no_grad():
            assert output_layer_loss(hidden, adapter, labels, smoothing).correct == sliced_cross_entropy(*given).correct


def test_the_whole_logits_never_exist():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    tensors, labels = problem(rows=64, classes=100)
    with Watch():
        sliced_cross_entropy(*tensors, labels, Smoothing(0.1), slice_rows=8).total.backward()
    assert max(sizes) == 8 * 100


def test_the_loss_scale_is_applied_before_gradients_are_rounded_to_float16():
    hidden, weight = torch.ones(1, 1), torch.zeros(2, 1, requires_grad=True)
    with torch.autocast("cpu", torch.float16), expecting_gradient(2.0**15):
        loss = sliced_cross_entropy(hidden, weight, torch.tensor([0.0, -19.0]), torch.tensor([0]), Smoothing())
    (loss.total * 2**15).backward()
    assert weight.grad[1].item() / 2**15 == pytest.approx(torch.e**-19, rel=0.01)


def test_float32_states_beside_a_float16_weight():
    (hidden, weight, bias), labels = problem(torch.float32)
    expected = functional.cross_entropy(functional.linear(hidden, weight, bias), labels, reduction="sum")
    loss = sliced_cross_entropy(hidden, weight.half(), bias.half(), labels, Smoothing())
    gradients = [torch.autograd.grad(total, (hidden, weight, bias)) for total in (loss.total, expected)]
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("slice_rows", [2, 8, None])
def test_r_drop_equals_its_definition(slice_rows):
    tensors, labels = problem(rows=22)
    labels, logits = labels[:11], functional.linear(*tensors).log_softmax(1)
    first, second = logits[0::2], logits[1::2]
    expected = sum(
        functional.cross_entropy(scores, labels, reduction="sum", label_smoothing=0.1) / 2
        + 5 * functional.kl_div(scores, other, reduction="sum", log_target=True) / 4
        for scores, other in ((first, second), (second, first))
    )
    with expecting_gradient(0.25):
        loss = sliced_cross_entropy(*tensors, labels, Smoothing(0.1), 5.0, slice_rows=slice_rows)
    torch.testing.assert_close((loss.total, loss.count), (expected, 11))
    torch.testing.assert_close(loss.nll, functional.nll_loss(first + second, labels, reduction="sum") / 2)
    torch.testing.assert_close(torch.autograd.grad(loss.total, tensors), torch.autograd.grad(expected, tensors))


@pytest.mark.parametrize("r_drop", [0.0, 3.0])
@pytest.mark.parametrize("is_adapted", [False, True])
def test_soft_targets_equal_cross_entropy_with_the_mixed_distribution(r_drop, is_adapted, monkeypatch):
    monkeypatch.setattr("sockeye_like.losses.cross_entropy._LEAST_ROWS", 4)
    monkeypatch.setattr("sockeye_like.losses.cross_entropy._CPU_SLICE", 0)
    (hidden, *_), labels = problem(torch.float32, rows=22)
    layer, labels = torch.nn.Linear(6, 11), labels[:11] if r_drop else labels
    layer = Adapter(layer) if is_adapted else layer
    teachers = [(torch.randn(len(labels), size), torch.nn.Linear(size, 11).requires_grad_(False)) for size in (3, 9)]
    taught = sum(teacher(states).softmax(1) for states, teacher in teachers) / 2
    targets = 0.3 * taught + 0.7 * (0.9 * functional.one_hot(labels, 11) + 0.1 / 11)
    copies = layer(hidden).log_softmax(1).view(len(labels), -1, 11).unbind(1)
    expected = sum(functional.cross_entropy(scores, targets, reduction="sum") for scores in copies) / len(copies)
    expected += r_drop * ((copies[0].exp() - copies[-1].exp()) * (copies[0] - copies[-1])).sum() / 4
    total = output_layer_loss(hidden, layer, labels, Smoothing(0.1), r_drop, SoftTargets(0.3, teachers)).total
    results = [(loss, torch.autograd.grad(loss, (hidden, *layer.parameters()))) for loss in (total, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("r_drop", [0.0, 3.0])
def test_gradients_in_bfloat16_are_the_exact_ones_up_to_rounding(r_drop):
    tensors, labels = problem(torch.bfloat16, rows=600, classes=50)
    gradients = []
    for leaves in (tensors, [tensor.double() for tensor in tensors]):
        given = *leaves, labels[:300] if r_drop else labels, Smoothing(0.1)
        loss = sliced_cross_entropy(*given, r_drop)
        gradients.append([loss.total.double(), *torch.autograd.grad(loss.total, leaves)])
    assert all((ours - exact).norm() < 0.02 * exact.norm() for ours, exact in zip(*gradients, strict=True))


@pytest.mark.parametrize("probability", [0.3, 0.9, 0.996, 0.9994, 0.99999])
@pytest.mark.parametrize("kind", ["plain", "smoothed", "r-drop", "taught"])
def test_a_confident_model_in_bfloat16_learns_as_well_as_under_torchs_autocast(probability, kind):
    torch.manual_seed(0)
    rows, classes, smoothing = 64, 300, 0.1 if kind == "smoothed" else 0.0
    labels = torch.randint(classes, (rows // 2,)).repeat_interleave(2)
    # With an identity as the output layer, the states are the logits.
    layer, logits = torch.nn.Linear(classes, classes, bias=False), torch.randn(rows, classes)
    torch.nn.init.eye_(layer.weight)
    rest = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1, keepdim=True)
    logits.scatter_(1, labels[:, None], rest + torch.tensor(probability).logit())
    teachers = SoftTargets(1.0, [(logits + 0.5 * torch.randn_like(logits), layer)]) if kind == "taught" else None

    def by_torch(states):
        scores = functional.linear(states, layer.weight.to(states.dtype))
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32)).log_softmax(1)
        targets = teachers.probabilities(slice(None), scores.dtype).detach() if teachers else labels
        total = functional.cross_entropy(scores, targets, reduction="sum", label_smoothing=smoothing)
        if kind == "r-drop":
            first, second = scores[0::2], scores[1::2]
            total = (total + 3 * ((first.exp() - second.exp()) * (first - second)).sum() / 2) / 2
        return total

    def by_us(states):
        r_drop = 3.0 * (kind == "r-drop")
        return output_layer_loss(states, layer, labels[:: 1 + bool(r_drop)], Smoothing(smoothing), r_drop, teachers)

    def gradient(loss_of, dtype):
        states = logits.to(dtype).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.float32):
            return torch.autograd.grad(loss_of(states), states)[0].double()

    exact = gradient(by_torch, torch.float64)
    ours, torchs = (gradient(loss_of, torch.float32) for loss_of in (lambda states: by_us(states).total, by_torch))
    assert (ours - exact).norm() < 1.1 * (torchs - exact).norm() + 0.005 * exact.norm()
    with torch.autocast("cpu", torch.bfloat16):
        loss = by_us(logits.requires_grad_())
    # A float32 softmax, torch's included, is off by a few steps of 1e-7, depending on the CPU's vector width.
    assert loss.nll / loss.count == pytest.approx(-math.log(probability), rel=0.02, abs=5e-7)


def test_a_label_whose_probability_underflows_has_a_finite_loss_and_its_gradient():
    hidden, weight = torch.ones(1, 1), torch.tensor([[0.0], [-500.0]], requires_grad=True)
    loss = sliced_cross_entropy(hidden, weight, None, torch.tensor([1]), Smoothing())
    assert loss.total.isfinite() and torch.autograd.grad(loss.total, weight)[0].tolist() == [[1], [-1]]
    with torch.no_grad():
        assert sliced_cross_entropy(hidden, weight, None, torch.tensor([1]), Smoothing()).total == 500


def sampler(samples):
    return ClassSampler(torch.arange(40) % 7, samples) if samples else None


def with_layer(rows=23, classes=40):
    (hidden, *_), labels = problem(rows=rows, classes=classes // 4)
    layer = torch.nn.Linear(6, classes).double()
    return hidden, layer, labels, [hidden, *layer.parameters()]


@pytest.mark.parametrize("r_drop", [0.0, 3.0])
def test_a_sample_of_all_classes_gives_the_whole_softmax(r_drop):
    hidden, layer, labels, tensors = with_layer(rows=22)
    labels = labels[:11] if r_drop else labels
    losses = [
        output_layer_loss(hidden, layer, labels, Smoothing(0.1), r_drop, sampler=sampler(count)) for count in (99, 0)
    ]
    torch.testing.assert_close(*((loss.total, loss.nll, torch.autograd.grad(loss.total, tensors)) for loss in losses))


def test_on_average_a_sampled_softmax_has_the_loss_and_the_gradients_of_the_whole():
    hidden, layer, labels, tensors = with_layer()

    def flat(samples):
        total = output_layer_loss(hidden, layer, labels, Smoothing(0.1), sampler=sampler(samples)).total
        return torch.cat([total[None] / 23, *(part.flatten() for part in torch.autograd.grad(total, tensors))])

    draws, whole = torch.stack([flat(15) for _ in range(300)]), flat(0)
    assert (draws - whole).norm(dim=1).mean() > 0.2 * whole.norm() > 3 * (draws.mean(0) - whole).norm()
