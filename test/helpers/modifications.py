"""What a researcher might give as ``modify_model`` and ``losses``, for a model of any family."""

import re

import torch
from torch import nn

#: The last projection of a feed-forward layer
_PROJECTION = re.compile(r".*\.(contract|fc2|wo|down_proj|output_dense)")


class Adapted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.down, self.up = layer, nn.Linear(layer.out_features, 3), nn.Linear(3, layer.out_features)
        # No weight file has this.
        self.register_buffer("gains", torch.rand(3) + 0.5, persistent=False)

    @property
    def weight(self):
        """T5 asks for its type."""
        return self.layer.weight

    def forward(self, states):
        states = self.layer(states)
        inner = self.down(states).tanh()
        return states + self.up(inner * self.gains.to(inner.dtype))


def add_adapters(model):
    """It renames weights, adds layers that the forward pass runs, and adds one that only a loss runs."""
    for name, layer in list(model.named_modules()):
        if _PROJECTION.fullmatch(name):
            model.set_submodule(name, Adapted(layer))
            width = layer.out_features
    model.probe = nn.Linear(width, 1)
    return model


def probe_loss(step):
    hidden = step.hidden.to(step.model.probe.weight.dtype)
    return (step.model.probe(hidden).float() - 1).square().sum()


def adapter_decay(step):
    """It reads weights inside the layers."""
    weights = [layer.up.weight for layer in step.model.modules() if isinstance(layer, Adapted)]
    return 0.01 * step.count * sum(weight.float().square().sum() for weight in weights)


RESEARCH = {"modify_model": add_adapters, "losses": {"probe": probe_loss, "decay": adapter_decay}}
