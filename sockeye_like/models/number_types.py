"""Changing the number type of a model for decoding."""

import warnings
from typing import TypeVar, cast

import torch
from torch import nn

from sockeye_like.errors import UserError

Model = TypeVar("Model", bound=nn.Module)


def in_number_type(model: Model, name: str, device: torch.device) -> Model:
    if name != "int8":
        return model.to(device, getattr(torch, name))
    if device.type != "cpu":
        raise UserError("--dtype int8 runs on the CPU only. Add --use-cpu, or use --engine ctranslate2.")
    with warnings.catch_warnings():
        # torch means to move this to another package, and says so at several levels.
        warnings.filterwarnings("ignore", message=r"(?s).*(quantiz|TypedStorage).*deprecated")
        from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

        # The layers that it swaps in are in train mode.
        return cast(Model, quantize_dynamic(model, {nn.Linear: per_channel_dynamic_qconfig}).eval())
