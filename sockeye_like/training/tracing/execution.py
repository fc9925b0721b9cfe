"""How the model runs in training: traced, compiled or as it is."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Inputs, call_with
from sockeye_like.device import torch_compat
from sockeye_like.training.memory import layers_of, replacing_forwards
from sockeye_like.training.tracing.checked import checked_trace
from sockeye_like.training.tracing.exported import export_trace

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Executable:
    #: It shares the model's parameters. A trace is frozen in train mode, so validation needs the model itself.
    module: nn.Module
    description: str
    is_trace: bool = False


class _CompiledByLayer(nn.Module):
    """Layers of one kind share their code, so depth costs no compilation. Outside this call the model stays eager."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.model = model
        self._compiled = {layer: torch.compile(layer.forward, dynamic=True) for layer in layers}

    def forward(self, *inputs: Any, **named: Any) -> Any:
        # Sizes that happen to be equal in the first batch would be compiled as one, and again once they differ.
        with (
            replacing_forwards(self._compiled),
            torch_compat.no_duck_shaping(),
            torch_compat.without_ddp_graph_splits(),
        ):
            return self.model(*inputs, **named)


def executable(
    model: nn.Module,
    execution: str,
    example: Inputs,
    required: bool,
    untraceable: str | None = None,
    checked: bool = False,
) -> Executable:
    """A model that cannot be traced faithfully runs eagerly, unless the user has `required` the trace."""
    model.train()
    if execution == "compile":
        if layers := layers_of(model):
            return Executable(_CompiledByLayer(model, layers), "compiled with torch.compile, layer by layer")
        return Executable(cast(nn.Module, torch.compile(model, dynamic=True)), "compiled with torch.compile")
    if execution == "eager":
        return Executable(model, "eager")
    tool, tracer = (
        ("torch.jit.trace", torch_compat.jit_trace) if torch_compat.has_jit_trace() else ("torch.export", export_trace)
    )
    if untraceable:
        return _eager_instead(model, tool, untraceable, required)
    try:
        trace = checked_trace(tracer, model, example) if checked else tracer(model, cast(tuple[Tensor, ...], example))
    except Exception as error:
        # What fails without a trace too is not the trace's fault.
        call_with(model, example)
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        return _eager_instead(model, tool, reason, required)
    return Executable(trace, f"traced with {tool}", is_trace=True)


def _eager_instead(model: nn.Module, tool: str, reason: str, required: bool) -> Executable:
    if required:
        raise UserError(
            f"The model cannot be traced with {tool}: {reason}\n"
            'Train it as it is, with execution="eager" (--execution eager).'
        )
    logger.info("The model cannot be traced with %s, so it runs eagerly: %s", tool, reason)
    return Executable(model, "eager")
