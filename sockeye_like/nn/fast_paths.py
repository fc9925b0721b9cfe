"""The CPU fast paths: faster matrix products, and swapping any model's plain layers for subclasses that use them.

Only layers of exactly torch's types are swapped. An adapter around a linear layer still runs, and calls the fast one.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from sockeye_like.device.torch_compat import cpu_has, may_have_forward_hooks, onednn_linear, packed_linear
from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.norms import LayerNorm

_LEAST_ELEMENTS_TO_PACK = 2**18
#: For a smaller layer in training, oneDNN takes longer to compile a kernel for a batch than it saves.
_LEAST_WEIGHTS = 2**12
#: This counts multiplications. A call to oneDNN costs several times as much as one to MKL.
_LEAST_WORK_FOR_ONEDNN = 2**21


@functools.cache
def mkl_is_slow() -> bool:
    """torch's float32 products go to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it."""
    is_amd = cpu_has("sse4a")
    return is_amd and cpu_has("avx512_f") and torch.backends.mkldnn.is_available()


class TrainingLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        in_float32 = input.is_cpu and input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        is_worth_it = self.training and in_float32 and self.in_features * self.out_features >= _LEAST_WEIGHTS
        if torch.compiler.is_dynamo_compiling() or not (is_worth_it and mkl_is_slow()):
            return nn.functional.linear(input, self.weight, self.bias)
        if input.ndim == 3:
            return self._as_convolution(input)
        return self._as_convolution(input.reshape(1, -1, self.in_features)).view(*input.shape[:-1], self.out_features)

    def _as_convolution(self, states: Tensor) -> Tensor:
        # A 1 x 1 convolution is the only float32 product that torch hands to oneDNN in both directions. Dilating
        # it changes nothing, except that torch then does so for a few rows on one thread too.
        image, kernel = (tensor.unsqueeze(2).permute(0, 3, 1, 2) for tensor in (states, self.weight.unsqueeze(1)))
        return nn.functional.conv2d(image, kernel, self.bias, dilation=2).permute(0, 2, 3, 1).squeeze(2)


class DecodingLinear(nn.Linear):
    """A layer whose weights no longer change. On its first call it rearranges them for the fastest product."""

    _layouts: "_Layouts | None" = None

    def forward(self, input: Tensor) -> Tensor:
        layouts = self._layouts
        if layouts is None:
            layouts = self._layouts = _laid_out(self.weight.detach(), None if self.bias is None else self.bias.detach())
        if input.ndim != 2:
            return self.forward(input.reshape(-1, self.in_features)).view(*input.shape[:-1], self.out_features)
        transposed, bias, packed, least_rows = layouts
        if packed is not None and input.shape[0] >= least_rows:
            return packed(input)
        return torch.mm(input, transposed) if bias is None else torch.addmm(bias, input, transposed)


class _Layouts(NamedTuple):
    transposed: Tensor
    bias: Tensor | None
    #: oneDNN's product, and the number of rows from which it is the faster
    packed: Callable[[Tensor], Tensor] | None = None
    least_rows: int = 0


def _laid_out(weight: Tensor, bias: Tensor | None) -> _Layouts:
    on_x86 = weight.is_cpu and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    can_pack = on_x86 and weight.dtype == torch.float32
    if can_pack and weight.numel() >= _LEAST_ELEMENTS_TO_PACK:
        return _Layouts(weight.t(), bias, packed_linear(weight, bias))
    transposed = weight.t().contiguous() if on_x86 else weight.t()
    if can_pack and mkl_is_slow():
        return _Layouts(transposed, bias, packed_linear(weight, bias), _LEAST_WORK_FOR_ONEDNN // weight.numel())
    return _Layouts(transposed, bias)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """``left @ right + bias``, outside autograd. It is quickest where `left` is contiguous or small."""
    if _goes_to_onednn(left):
        return onednn_linear(left, right.t(), bias)
    return left @ right if bias is None else torch.addmm(bias, left, right)


def for_many_products(right: Tensor, rows: int) -> Tensor:
    """The layout in which `product` is fastest with it. Intel's matrix units repay a copy over some hundred `rows`."""
    return right.contiguous() if rows > 500 and _goes_to_onednn(right) and not mkl_is_slow() else right


def product_type(weight: Tensor) -> torch.dtype:
    """What a product with `weight` is computed in: autocast's type where that is on."""
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype


def _goes_to_onednn(operand: Tensor) -> bool:
    """Whether to call oneDNN directly. torch's way to it adds a bias in a separate pass."""
    if not operand.is_cpu or operand.dtype not in (torch.float32, torch.bfloat16):
        return False
    return mkl_is_slow() or (operand.dtype == torch.bfloat16 and _has_matrix_units())


@functools.cache
def _has_matrix_units() -> bool:
    return cpu_has("amx_bf16")


Module = TypeVar("Module", bound=nn.Module)

_FOR_TRAINING: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: TrainingLinear,
    nn.Dropout: Dropout,
    nn.LayerNorm: LayerNorm,
}
_is_sparing = ContextVar("is_sparing", default=False)


def swap_for_training(model: nn.Module) -> None:
    """Swap the layers in place. Names, parameters and hooks stay, and so does every result in evaluation mode."""
    for module in model.modules():
        if type(module) in _FOR_TRAINING and not getattr(module, "inplace", False):
            module.__class__ = _FOR_TRAINING[type(module)]


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether its weight and bias are all that it computes with, so that a caller may use them in its place."""
    return (
        type(layer) in (nn.Linear, TrainingLinear)
        and "forward" not in vars(layer)
        and not may_have_forward_hooks(layer)
    )


@contextlib.contextmanager
def sparing_memory(is_sparing: bool) -> Iterator[None]:
    """Copies for decoding that are made meanwhile rearrange no weights, which would take their memory a second time."""
    token = _is_sparing.set(is_sparing)
    try:
        yield
    finally:
        _is_sparing.reset(token)


def copy_for_decoding(module: Module, unchanged: tuple[type[nn.Module], ...] = ()) -> Module:
    """A copy in evaluation mode that shares the parameters. The original is left alone, and threads may share the copy.

    It rearranges each weight when it first needs it, so make a new one after the weights change. Modules of the
    `unchanged` types keep the original's layers.

    A step of a small model is hundreds of tiny operations, and torch's way of calling a module and of finding its
    parameters costs more than most of them. The copy does both as a plain Python object would.
    """
    attributes = {name: value.copy() if isinstance(value, dict) else value for name, value in vars(module).items()}
    kind: Any = type(module)
    if is_plain_linear(module) and type(module.weight) is nn.Parameter and not _is_sparing.get():
        kind = DecodingLinear
    if kind.__call__ is nn.Module.__call__ and "forward" not in attributes and not may_have_forward_hooks(module):
        kind = _called_directly(kind, kind.forward)
    copy = object.__new__(kind)
    vars(copy).update(attributes, training=False)
    if not isinstance(module, unchanged):
        for name, child in module.named_children():
            copy.add_module(name, copy_for_decoding(child, unchanged))
    for members in (copy.named_children(), copy.named_parameters(recurse=False), copy.named_buffers(recurse=False)):
        vars(copy).update(members)
    return cast(Module, copy)


@functools.cache
def _called_directly(kind: type[nn.Module], forward: Callable[..., Any]) -> type[nn.Module]:
    return type(kind.__name__, (kind,), {"__call__": forward, "__module__": kind.__module__})
