import re

import pytest
import torch
from torch import nn

from sockeye_like import UserError
from sockeye_like.training.memory import ActivationCheckpointing
from test.helpers.custom_models import POINTS, assert_same_state, fit
from test.helpers.faults import after_update
from test.helpers.tracing import without_inductor


def block(width):
    """Spectral norm computes with the buffers that it has just updated."""
    linear = nn.utils.parametrizations.spectral_norm(nn.Linear(width, 8))
    return [linear, nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.2)]


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.output = nn.ModuleList(nn.Sequential(*block(width)) for width in (3, 8)), nn.Linear(8, 1)

    def forward(self, states):
        for layer in self.layers:
            states = layer(states)
        return self.output(states)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.ModuleDict({"block": nn.Sequential(*block(width)[:2]), "act": nn.ReLU(inplace=True)}) for width in (3, 8)
        )
        self.output = nn.Linear(8, 1)

    def forward(self, states):
        for layer in self.layers:
            states = layer["act"](layer["block"](states))
        return self.output(states)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrence, self.norm, self.output = nn.GRU(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)

    def forward(self, points):
        return self.output(self.norm(self.recurrence(points)[0]))


def flat():
    layers = [layer for width in (3, 8, 8) for layer in block(width)]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(8, 1))


MODELS = {
    "a list": Listed,
    "a list of dictionaries": Named,
    "a flat sequence": flat,
    "a sequence of blocks": lambda: nn.Sequential(nn.Sequential(*block(3)), nn.Sequential(*block(8)), nn.Linear(8, 1)),
    "plain children": Plain,
}


@pytest.mark.parametrize("kind", MODELS)
def test_it_changes_neither_weights_nor_statistics_and_leaves_the_model_unpatched(tmp_path, kind):
    model = fit(MODELS[kind], tmp_path / "saving", activation_checkpointing=True)
    assert_same_state(model, fit(MODELS[kind], tmp_path / "plain", execution="eager"))
    assert {int(count) for name, count in model.named_buffers() if name.endswith("num_batches_tracked")} == {4}
    assert not any("forward" in vars(module) for module in model.modules())
    assert re.search(r"Execution:.*checkpointing.* \d+", (tmp_path / "saving" / "log").read_text())


def test_batch_norm_updates_once_in_a_compiled_model(tmp_path):
    with without_inductor("aot_eager"):
        model = fit(Listed, tmp_path, activation_checkpointing=True, execution="compile")
    assert "Execution: compiled" in (tmp_path / "log").read_text()
    assert [int(layer[1].num_batches_tracked) for layer in model.layers] == [4, 4]


@pytest.mark.parametrize("kind", MODELS)
def test_fewer_activations_are_kept(kind):
    def kept_values():
        kept = {}

        def note(tensor):
            if not isinstance(tensor, nn.Parameter):
                kept[tensor.data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(POINTS)
        return sum(tensor.numel() for tensor in kept.values())

    model = MODELS[kind]()
    plain = kept_values()
    with ActivationCheckpointing(model).attached():
        assert 0 < kept_values() < plain


def test_callbacks_get_the_unpatched_model(tmp_path):
    seen = []

    def look(event):
        seen.extend("forward" in vars(layer) for layer in event.model.layers)

    fit(Listed, tmp_path, activation_checkpointing=True, callbacks=[look])
    assert seen == [False, False]


def test_a_forward_that_the_user_has_set_is_put_back_even_after_an_error(tmp_path):
    model = Listed()
    forward = model.layers[0].forward = model.layers[0].forward
    with after_update(1, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        fit(lambda: model, tmp_path, activation_checkpointing=True)
    assert model.layers[0].forward is forward and "forward" not in vars(model.layers[1])


def test_a_model_without_layers_is_refused(tmp_path):
    with pytest.raises(UserError, match="--activation-checkpointing"):
        fit(lambda: nn.Linear(3, 1), tmp_path, activation_checkpointing=True)
