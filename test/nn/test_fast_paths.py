import copy

import pytest
import torch
from torch import nn

from sockeye_like.nn import fast_paths
from sockeye_like.nn.fast_paths import copy_for_decoding, swap_for_training
from test.helpers.tiny_models import Adapter, tiny_model, tokens


def operators_of(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        function()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("mkl_is_slow", [False, True])
@pytest.mark.parametrize(("size", "has_bias"), [(128, False), (128, True), (4096, True)])
def test_each_way_of_multiplying_gives_the_layers_result(monkeypatch, mkl_is_slow, size, has_bias):
    monkeypatch.setattr(fast_paths, "mkl_is_slow", lambda: mkl_is_slow)
    torch.manual_seed(0)
    layer = nn.Linear(128, size, has_bias)
    fast = copy_for_decoding(layer)
    assert isinstance(fast, fast_paths.DecodingLinear) and fast.weight is layer.weight
    for states in (torch.randn(1, 128), torch.randn(200, 128), torch.randn(3, 1, 128)):
        torch.testing.assert_close(fast(states), layer(states))


def test_a_foreign_model_gets_the_fast_paths_under_the_same_names(monkeypatch):
    monkeypatch.setattr(fast_paths, "mkl_is_slow", lambda: True)
    monkeypatch.setattr(fast_paths, "_LEAST_WEIGHTS", 0)
    model, states = nn.Sequential(Adapter(nn.Linear(4, 6)), nn.Dropout(1e-9)), torch.randn(5, 4)
    before, parameters = copy.deepcopy(model), dict(model.named_parameters())
    swap_for_training(model)
    assert all(parameters.pop(name) is parameter for name, parameter in model.named_parameters()) and not parameters
    operators = operators_of(lambda: model(states))
    assert {"sockeye_like::keep_mask", "aten::conv2d"} <= operators and "aten::linear" not in operators
    results = [torch.autograd.grad(module(states).sin().sum(), list(module.parameters())) for module in (model, before)]
    torch.testing.assert_close(*results)
    assert torch.equal(model.eval()(states), before.eval()(states))


class Doubling(nn.Linear):
    def forward(self, states):
        return 2 * super().forward(states)


def adapt(layer, how):
    if how == "wrapper":
        return Adapter(layer)
    if how == "subclass":
        return Doubling(layer.in_features, layer.out_features)
    if how == "hook":
        layer.register_forward_hook(lambda _, __, output: 2 * output)
    elif how == "parametrization":
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanhshrink())
    else:
        forward = layer.forward
        layer.forward = lambda states: 2 * forward(states)
    return layer


@pytest.mark.parametrize("how", ["wrapper", "subclass", "hook", "parametrization", "patched forward"])
def test_no_adapter_is_skipped_in_training_or_decoding(how):
    model, source, target = tiny_model().eval(), tokens(5, 3), tokens(4, 4)
    for parent in list(model.decoder.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, adapt(child, how))
    (expected,) = model.eval()(source, target)
    assert not torch.allclose(expected, tiny_model().eval()(source, target)[0], atol=0.01)
    swap_for_training(model)
    assert torch.equal(model(source, target)[0], expected)
    with torch.inference_mode():
        decoding = model.cached_decoder()(source)
        stepped = torch.stack([decoding.step(column) for column in target.unbind(1)], 1)
    torch.testing.assert_close(stepped, expected, rtol=1e-4, atol=1e-4)


def test_a_copy_for_decoding_leaves_the_training_model_as_it_is():
    def snapshot():
        return [(module, type(module), module.training, sorted(vars(module))) for module in model.modules()]

    model, inputs = tiny_model(), (tokens(5, 3), tokens(4, 4))
    swap_for_training(model)
    before, fast = snapshot(), copy_for_decoding(model)
    with torch.inference_mode():
        (found,) = fast(*inputs)
    assert snapshot() == before and model.training
    torch.testing.assert_close(found, model.eval()(*inputs)[0])
