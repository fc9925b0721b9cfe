"""The CPU fast paths, applied to any model by swapping its plain layers for subclasses with the same parameters.

Only layers of exactly torch's types are swapped. An adapter around a linear layer still runs, and calls the fast one.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from torch import nn

from sockeye_like.device.torch_compat import may_have_forward_hooks
from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.norms import LayerNorm
from sockeye_like.nn.products import DecodingLinear, TrainingLinear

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
