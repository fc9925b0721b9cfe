"""Matrix products for training, through whichever library is the faster on this CPU."""

import functools

import torch
from torch import Tensor, nn

from sockeye_like.runtime.compat import cpu_has, onednn_linear


@functools.cache
def mkl_is_slow() -> bool:
    """torch's float32 products go to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it."""
    is_amd = cpu_has("sse4a")
    return is_amd and cpu_has("avx512_f") and torch.backends.mkldnn.is_available()


def linear(layer: nn.Linear, states: Tensor) -> Tensor:
    """`states` are (rows, positions, size)."""
    in_float32 = states.is_cpu and states.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if torch.compiler.is_dynamo_compiling() or not (layer.training and in_float32 and mkl_is_slow()):
        output: Tensor = layer(states)
        return output
    # A 1 x 1 convolution is the only float32 product that torch hands to oneDNN in both directions. Dilating
    # it changes nothing, except that torch then does so for a few rows on one thread too.
    image, kernel = (tensor.unsqueeze(2).permute(0, 3, 1, 2) for tensor in (states, layer.weight.unsqueeze(1)))
    return nn.functional.conv2d(image, kernel, layer.bias, dilation=2).permute(0, 2, 3, 1).squeeze(2)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """``left @ right + bias``, outside autograd. It is quickest where `left` is contiguous or small."""
    if left.is_cpu and left.dtype in (torch.float32, torch.bfloat16) and mkl_is_slow():
        return onednn_linear(left, right.t(), bias)
    return left @ right if bias is None else torch.addmm(bias, left, right)


def product_type(weight: Tensor) -> torch.dtype:
    """What a product with `weight` is computed in: autocast's type where that is on."""
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
