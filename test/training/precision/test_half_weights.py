"""Level O2: gradients are summed in float32, and what is frozen has no master."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sockeye_like import Loss, Trainer
from sockeye_like.nn.fast_paths import swap_for_training
from test.helpers.custom_models import Regression, fit
from test.helpers.processes import succeed

O2 = {"amp": True, "amp_dtype": "bfloat16", "amp_level": "O2"}


class Product(Regression):
    """The gradient of each weight is the batch's input."""

    def loss(self, outputs, batch):
        return Loss(outputs[0].float().sum(), 1)


def sum_one_large_gradient_and_many_small(folder, update_interval):
    """bfloat16 holds each exactly, and no sum of them."""
    points = torch.tensor([1.0] + [2.0**-10] * 31)[:, None].expand(-1, 3)
    model = nn.Linear(3, 1, bias=False)
    nn.init.zeros_(model.weight)
    settings = {"optimizer": "sgd", "initial_learning_rate": 1, "max_updates": 1, "update_interval": update_interval}
    Trainer(Product(model), DataLoader(TensorDataset(points)), output=folder, **settings, **O2).fit()
    assert model.weight.tolist() == [[-(1 + 31 * 2**-10) / 32] * 3]


def test_accumulation_loses_no_small_gradient(tmp_path):
    sum_one_large_gradient_and_many_small(tmp_path, 32)


@pytest.mark.long
def test_nor_does_the_exchange(tmp_path):
    succeed(2, sum_one_large_gradient_and_many_small, tmp_path, 16)


@pytest.mark.parametrize("has_bias", [True, False])
def test_nor_does_a_norm_over_the_rows_of_a_large_batch(has_bias):
    torch.manual_seed(0)
    states, incoming, gradients = torch.randn(4096, 16), torch.randn(4096, 16) + 0.1, []
    for dtype in (torch.bfloat16, torch.float64):
        swap_for_training(norm := nn.LayerNorm(16, bias=has_bias, dtype=dtype))
        gradients.append(torch.autograd.grad(norm(states.to(dtype)), list(norm.parameters()), incoming.to(dtype)))
    assert all((ours - exact).norm() < 0.01 * exact.norm() for ours, exact in zip(*gradients, strict=True))


def test_gradients_that_a_model_brings_do_not_count(tmp_path):
    def used():
        model = nn.Linear(3, 1)
        model(torch.ones(3)).backward()
        return model

    for name, precision in (("float32", {}), ("half", O2)):
        clean = fit(lambda: nn.Linear(3, 1), tmp_path / name / "clean", optimizer="sgd", **precision)
        assert torch.equal(fit(used, tmp_path / name / "used", optimizer="sgd", **precision).weight, clean.weight)


WIDTH = 37


def with_a_frozen_layer(published_as):
    model = nn.Sequential(nn.Linear(3, WIDTH), nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.Linear(WIDTH, 1))
    return model.to(published_as).float()


def bytes_in_square_matrices():
    gc.collect()
    found = [
        tensor
        for tensor in gc.get_objects()
        if issubclass(type(tensor), torch.Tensor) and tensor.shape == (WIDTH, WIDTH)
    ]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in found}.values())


@pytest.mark.long
def test_frozen_weights_that_were_published_in_bfloat16_are_held_once_in_that_type(tmp_path, monkeypatch):
    loss, held = Regression.loss, set()

    def measured(task, *given):
        held.add((torch.is_grad_enabled(), bytes_in_square_matrices() // WIDTH**2))
        return loss(task, *given)

    monkeypatch.setattr(Regression, "loss", measured)
    fit(lambda: with_a_frozen_layer(torch.bfloat16), tmp_path, max_updates=1, execution="eager", **O2)
    assert held == {(True, 2), (False, 4)}


@pytest.mark.long
@pytest.mark.parametrize("published_as", [torch.bfloat16, torch.float32])
def test_frozen_weights_keep_every_bit_through_checkpoints_and_a_resume(tracer, tmp_path, published_as):
    torch.manual_seed(0)
    first, settings = with_a_frozen_layer(published_as), {"checkpoint_interval": 2, "ema_decay": 0.9, **O2}
    unbroken = fit(lambda: with_a_frozen_layer(published_as), tmp_path / "unbroken", **settings)
    for updates in (2, 4):
        resumed = fit(lambda: with_a_frozen_layer(published_as), tmp_path / "resumed", max_updates=updates, **settings)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    for weights in (resumed.state_dict(), torch.load(tmp_path / "resumed" / "params.00002")):
        torch.testing.assert_close(weights["1.weight"], first[1].weight.detach(), rtol=0, atol=0)
        assert not torch.equal(weights["0.weight"], first[0].weight)
