"""Changing the number type of a model for decoding."""

from typing import TypeVar

import torch
from torch import nn

from sockeye_like.core.errors import UserError
from sockeye_like.runtime.compat import with_int8_linear_layers

Model = TypeVar("Model", bound=nn.Module)


def in_number_type(model: Model, name: str, device: torch.device) -> Model:
    if name != "int8":
        return model.to(device, getattr(torch, name))
    if device.type != "cpu":
        raise UserError("--dtype int8 runs on the CPU only. Add --use-cpu, or use --engine ctranslate2.")
    return with_int8_linear_layers(model)
