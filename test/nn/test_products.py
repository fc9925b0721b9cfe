import pytest
import torch

from sockeye_like.nn import fast_paths
from test.helpers.runs import assert_close_run

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(fast_paths, "mkl_is_slow", lambda: True)
    monkeypatch.setattr(fast_paths, "_LEAST_WEIGHTS", 0)


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (40, 16), (), (5,), (2, 3, 4)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_layer_as_a_convolution(shape, bias):
    layer, states = fast_paths.TrainingLinear(48, 20, bias), torch.randn(*shape, 48, requires_grad=True)
    incoming, results = torch.randn(*shape, 20), []
    for output in (layer(states), torch.nn.functional.linear(states, layer.weight, layer.bias)):
        results.append((output, torch.autograd.grad(output, [states, *layer.parameters()], incoming)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_product_in_every_layout():
    left, right, bias = torch.randn(9, 30), torch.randn(30, 17), torch.randn(17)
    for first in (left, left.t().contiguous().t()):
        for other in (right, right.t().contiguous().t()):
            torch.testing.assert_close(fast_paths.product(first, other, bias), left @ right + bias)


def test_both_libraries_train_the_same_model(run, monkeypatch):
    plain = run.beside("plain")
    run.train("--max-updates 5 --optimizer sgd --batch-size 20")
    monkeypatch.setattr(fast_paths, "mkl_is_slow", lambda: False)
    plain.train("--max-updates 5 --optimizer sgd --batch-size 20")
    assert_close_run(run, plain)
