"""Layers as plain functions of their present weights, for decoding.

A step of a small model is hundreds of tiny operations, and calling a module costs more than most of them.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sockeye_like.nn.feed_forward import FeedForward
from sockeye_like.nn.process import LAYER_NORM_EPSILON, Process
from sockeye_like.nn.products import mkl_is_slow
from sockeye_like.runtime.compat import packed_linear

Function = Callable[[Tensor], Tensor]

_LEAST_ELEMENTS_TO_PACK = 2**18
#: In multiplications. A call to oneDNN costs several times as much as one to MKL.
_LEAST_WORK_FOR_ONEDNN = 2**21


def frozen_linear(layer: nn.Module) -> Function:
    if not isinstance(layer, nn.Linear):
        return layer.forward
    weight, bias = layer.weight.detach(), None if layer.bias is None else layer.bias.detach()
    on_x86 = weight.is_cpu and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    can_pack = on_x86 and weight.dtype == torch.float32
    if can_pack and weight.numel() >= _LEAST_ELEMENTS_TO_PACK:
        return packed_linear(weight, bias)
    transposed = weight.t().contiguous() if on_x86 else weight.t()

    def plain(states: Tensor) -> Tensor:
        return torch.mm(states, transposed) if bias is None else torch.addmm(bias, states, transposed)

    if not (can_pack and mkl_is_slow()):
        return plain
    packed, least_rows = packed_linear(weight, bias), _LEAST_WORK_FOR_ONEDNN // weight.numel()
    return lambda states: plain(states) if states.shape[0] < least_rows else packed(states)


def frozen_feed_forward(layer: FeedForward) -> Function:
    expand, contract, activation = frozen_linear(layer.expand), frozen_linear(layer.contract), layer.activation
    if layer.gate is None:
        return lambda states: contract(activation(expand(states)))
    gate = frozen_linear(layer.gate)
    return lambda states: contract(activation(expand(states)) * gate(states))


def frozen_process(process: Process) -> Callable[[Tensor, Tensor], Tensor]:
    """A function of the states and the sublayer's input."""
    steps = process.steps.replace("d", "")
    if steps == "r" and not process.clamp:
        return torch.add
    if steps == "n" and process.norm is not None and not process.clamp:
        shape, weight, bias = process.norm.normalized_shape, process.norm.weight, process.norm.bias
        return lambda states, _: torch.layer_norm(states, shape, weight, bias, LAYER_NORM_EPSILON)
    return process.forward
