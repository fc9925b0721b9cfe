"""How the model runs in training, traced or as it is, and the module that takes a batch to its loss."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor, nn

from sockeye_like.core.errors import UserError, first_line
from sockeye_like.core.protocols import Batch, Inputs, Loss, Task, call_with
from sockeye_like.device import torch_compat
from sockeye_like.training.precision.modes import Precision
from sockeye_like.training.tracing.checked import checked_trace
from sockeye_like.training.tracing.exported import export_trace

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Executable:
    #: It shares the model's parameters. A trace is frozen in train mode, so validation needs the model itself.
    module: nn.Module
    description: str
    is_trace: bool = False


class WithLoss(nn.Module):
    """What the workers' wrapper holds and a pass calls: from a batch on the device to its loss."""

    def __init__(self, task: Task, runnable: nn.Module, precision: Precision) -> None:
        super().__init__()
        self.runnable, self._task, self._precision = runnable, task, precision

    def forward(self, batch: Batch) -> Loss:
        return self._loss(batch, self._task.loss)

    def shaped(self, batch: Batch) -> Batch:
        """Each batch goes through this on the host, perhaps in another thread."""
        return batch

    def release_memory(self) -> None:
        """Frees whatever it keeps from one pass to the next."""

    def _loss(self, batch: Batch, loss: Callable[[Any, Batch], Loss]) -> Loss:
        inputs = self._precision.cast_inputs(self._task.inputs(batch, True))
        with self._precision.computing():
            return loss(call_with(self.runnable, inputs), batch)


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
    if execution != "trace":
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
        return _eager_instead(model, tool, first_line(error), required)
    return Executable(trace, f"traced with {tool}", is_trace=True)


def _eager_instead(model: nn.Module, tool: str, reason: str, required: bool) -> Executable:
    if required:
        raise UserError(
            f"The model cannot be traced with {tool}: {reason}\n"
            'Train it as it is, with execution="eager" (--execution eager).'
        )
    logger.info("The model cannot be traced with %s, so it runs eagerly: %s", tool, reason)
    return Executable(model, "eager")
