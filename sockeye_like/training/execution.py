"""Tracing or compiling the model. torch deprecates tracing, so this is the only place that calls it."""

import functools
import warnings
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sockeye_like.errors import UserError

DESCRIPTIONS = {
    "trace": "traced with torch.jit.trace on a validation batch",
    "eager": "eager",
    "compile": "compiled with torch.compile",
}


class _Traced(nn.Module):
    def __init__(self, traced: nn.Module) -> None:
        super().__init__()
        self.traced = traced

    def forward(self, *inputs: Tensor) -> Any:
        # The optimising executor specialises on each new shape, slowly, and its first runs round differently
        # from later ones, which an exact resume cannot allow.
        with torch.jit.optimized_execution(False):
            return self.traced(*inputs)


def recompute_layers(model: nn.Module) -> None:
    """Activation checkpointing of each member of a `ModuleList`. Parameters keep their names."""
    for stack in model.modules():
        if isinstance(stack, nn.ModuleList):
            for layer in stack:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


def executable(model: nn.Module, execution: str, example: tuple[Tensor, ...]) -> nn.Module:
    """A module with `model`'s own parameters. A trace is frozen in train mode, so validation needs `model` itself."""
    model.train()
    if execution == "compile":
        return cast(nn.Module, torch.compile(model, dynamic=True))
    if execution == "eager":
        return model
    try:
        return _Traced(_trace(model, example))
    except Exception as error:
        # What fails without a trace too is not the trace's fault.
        model(*example)
        raise UserError(
            f"The model cannot be traced: {str(error).strip().splitlines()[0]}\n"
            'Train it as it is, with execution="eager" (--execution eager).'
        ) from error


def _trace(model: nn.Module, example: tuple[Tensor, ...]) -> nn.Module:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`torch\.jit\.trace", DeprecationWarning)
        # A branch on a tensor's value would be frozen, and the run silently wrong. torch's own layers only check sizes.
        warnings.filterwarnings("error", category=torch.jit.TracerWarning)
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"torch\.")
        # torch's check compares two runs, which dropout makes differ.
        return cast(nn.Module, torch.jit.trace(model, example, check_trace=False))
