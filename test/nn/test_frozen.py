import pytest
import torch

from sockeye_like.nn import frozen


@pytest.mark.parametrize("mkl_is_slow", [False, True])
@pytest.mark.parametrize(("size", "has_bias"), [(128, False), (128, True), (4096, True)])
def test_each_way_of_multiplying_gives_the_layers_result(monkeypatch, mkl_is_slow, size, has_bias):
    monkeypatch.setattr(frozen, "mkl_is_slow", lambda: mkl_is_slow)
    torch.manual_seed(0)
    layer = torch.nn.Linear(128, size, has_bias)
    function = frozen.frozen_linear(layer)
    for states in (torch.randn(1, 128), torch.randn(200, 128)):
        torch.testing.assert_close(function(states), layer(states))
