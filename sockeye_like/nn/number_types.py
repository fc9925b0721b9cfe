"""Changing the number type of a model for decoding, and of its weights for shipping."""

import collections
from typing import TypeVar

import torch
from torch import nn

from sockeye_like.core.errors import UserError
from sockeye_like.device.torch_compat import with_int8_linear_layers
from sockeye_like.storage.weights import Weights, copy_to_cpu

Model = TypeVar("Model", bound=nn.Module)


def cast_model(model: Model, device: torch.device, dtype: torch.dtype) -> Model:
    """Cast in place. transformers' rotary frequencies stay float32, as their rounding error grows with distance."""
    frequencies = {name: buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    model.to(device, dtype)
    for name, buffer in frequencies.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer.to(device))
    return model


def in_number_type(model: Model, name: str, device: torch.device) -> Model:
    if name != "int8":
        return cast_model(model, device, getattr(torch, name))
    if device.type != "cpu":
        raise UserError("--dtype int8 runs on the CPU only. Add --use-cpu, or use --engine ctranslate2.")
    return with_int8_linear_layers(model)


def type_of_weights(weights: Weights) -> str:
    """The type that most of their numbers have."""
    sizes = collections.Counter[str]()
    for tensor in weights.values():
        sizes[str(tensor.dtype).removeprefix("torch.")] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default="float32")


def stored_as(weights: Weights, name: str) -> Weights:
    converted = copy_to_cpu(weights, getattr(torch, name))
    for key, tensor in converted.items():
        if not tensor.isfinite().all() and weights[key].isfinite().all():
            raise UserError(f"{key} has values that are too large for {name}. Use bfloat16.")
    return converted
