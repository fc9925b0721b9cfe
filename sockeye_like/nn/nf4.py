"""Frozen linear layers in four bits, for QLoRA (Dettmers et al., 2023), through bitsandbytes."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.core.extras import import_extra
from sockeye_like.device.memory import is_out_of_memory
from sockeye_like.storage.weights import Weights

#: So many weights share a scale.
_BLOCK = 64
_SCALES = ".nf4_scales"


class Nf4Linear(nn.Linear):
    """Both of its tensors have integer types, so that casting a model to another precision leaves them alone."""

    #: The bits of a float32 for each block. `weight` has two values a byte.
    nf4_scales: nn.Parameter

    def forward(self, states: Tensor) -> Tensor:
        codes, state = _for_bitsandbytes(self.weight, self.nf4_scales)
        try:
            output: Tensor = _library().matmul_4bit(states.bfloat16(), codes, state)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"--lora-base-dtype nf4: bitsandbytes cannot run on this {states.device.type}: "
                f"{' '.join(str(error).split())[:200]} Check it with python -m bitsandbytes, or use bfloat16."
            ) from error
        return output if self.bias is None else output + self.bias.to(output.dtype)


def quantize(layers: Iterable[nn.Linear], are_restored: bool) -> None:
    """Turns each into an `Nf4Linear`. Weights that `are_restored` from a file later only get their place."""
    functional = _library().functional
    for layer in layers:
        weight = layer.weight.detach()
        if are_restored or weight.is_meta:
            codes = weight.new_zeros(weight.numel() // 2, dtype=torch.uint8)
            scales = weight.new_zeros(-(-weight.numel() // _BLOCK), dtype=torch.float32)
        else:
            codes, state = functional.quantize_4bit(weight, blocksize=_BLOCK, quant_type="nf4")
            scales = state.absmax.float()
        layer.__class__ = Nf4Linear
        layer.weight = nn.Parameter(codes.view(torch.int8).view(len(weight), -1), requires_grad=False)
        layer.register_parameter(_SCALES[1:], nn.Parameter(scales.view(torch.int32), requires_grad=False))


def dequantized(weights: Weights) -> Weights:
    whole = {name: tensor for name, tensor in weights.items() if not name.endswith(_SCALES)}
    for layer in (name.removesuffix(_SCALES) for name in weights.keys() - whole.keys()):
        codes, state = _for_bitsandbytes(weights[f"{layer}.weight"], weights[layer + _SCALES])
        whole[f"{layer}.weight"] = _library().functional.dequantize_4bit(codes, state)
    return whole


def weights_in(parameter: Tensor) -> int:
    """How many of a model's weights a parameter stands for."""
    return parameter.numel() * {torch.int8: 2, torch.int32: 0}.get(parameter.dtype, 1)


def _for_bitsandbytes(codes: Tensor, scales: Tensor) -> tuple[Tensor, Any]:
    shape = torch.Size((codes.size(0), 2 * codes.size(1)))
    state = _library().functional.QuantState(scales.view(torch.float32), shape, None, _BLOCK, "nf4", torch.bfloat16)
    return codes.view(torch.uint8).view(-1, 1), state


@functools.cache
def _library() -> Any:
    return import_extra("bitsandbytes", "qlora", "A model with --lora-base-dtype nf4")
