"""--execution compile: fixed shapes, the layers and the loss compiled once, and a CUDA graph for each shape."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from sockeye_like.core.errors import first_line
from sockeye_like.core.protocols import Batch, Job, Loss
from sockeye_like.device import cuda, torch_compat
from sockeye_like.device.memory import is_out_of_memory
from sockeye_like.process.logs import worker_logger
from sockeye_like.training.memory import layers_of, replacing_forwards
from sockeye_like.training.options import ExecutionOptions
from sockeye_like.training.precision.modes import Precision
from sockeye_like.training.tracing.execution import WithLoss
from sockeye_like.training.tracing.graphs import PassGraphs


class Mode(enum.Enum):
    EAGER = enum.auto()
    #: Compiled, but with the eager model's random numbers, so that the two can be compared
    COMPARABLE = enum.auto()
    COMPILED = enum.auto()
    GRAPHED = enum.auto()


class Compiled(WithLoss):
    """It starts eagerly, since kernels are chosen for the first batch that is compiled, and trials are small."""

    def __init__(self, job: Job, precision: Precision, options: ExecutionOptions, device: torch.device) -> None:
        super().__init__(job.task, job.task.model, precision)
        self.mode = Mode.EAGER
        self.shapes = job.fixed_shapes
        #: FSDP's collectives cannot be captured, nor can checkpointing's reading of the random state.
        self.can_graph = bool(self.shapes) and cuda.is_gpu(device) and not options.is_eager_inside
        self._device, self._layers = device, layers_of(job.task.model)
        self._compiled: dict[tuple[Any, bool], Callable[..., Any]] = {}
        self._graphs: PassGraphs | None = None

    @property
    def description(self) -> str:
        if self.mode is Mode.EAGER:
            return "eager"
        parts = "the layers" if self._layers else "the model"
        text = f"compiled with torch.compile: {parts}{' and the loss, in fixed shapes' if self.shapes else ''}"
        return f"{text}, as CUDA graphs" if self.mode is Mode.GRAPHED else text

    def shaped(self, batch: Batch) -> Batch:
        return self.shapes.padded(batch) if self.shapes else batch

    def release_memory(self) -> None:
        self._graphs = None

    def give_up_graphs(self, reason: str) -> None:
        worker_logger.warning("The compiled model runs without CUDA graphs: %s", reason)
        self.mode, self._graphs = Mode.COMPILED, None

    def forward(self, batch: Batch) -> Loss:
        if self.mode is Mode.EAGER:
            return super().forward(batch)
        if not self.shapes:
            with self._compiling():
                return super().forward(batch)
        masked, count = self.shapes.masked(batch)
        run = functools.partial(self._masked_loss, self.shapes.masked_loss)
        return dataclasses.replace(self._replayed(run, masked) or run(masked), count=count)

    def _replayed(self, run: Callable[[Batch], Loss], batch: Batch) -> Loss | None:
        """A graph computes what the compiled code does, so a worker may give graphs up by itself."""
        if self.mode is not Mode.GRAPHED:
            return None
        self._graphs = self._graphs or PassGraphs(self.runnable, self._device)
        try:
            return self._graphs.loss(run, batch)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self.give_up_graphs(first_line(error))
            return None

    def _masked_loss(self, loss: Callable[[Any, Batch], Loss], batch: Batch) -> Loss:
        with self._compiling():
            return self._loss(batch, self._compile("loss", loss))

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        """Layers of one kind share their code, so depth costs no compilation. Outside of this the model is eager."""
        parts: list[nn.Module] = self._layers or [self.runnable]
        with replacing_forwards({part: self._compile(part, part.forward) for part in parts}), torch_compat.compiling():
            yield

    def _compile(self, key: Any, function: Callable[..., Any]) -> Callable[..., Any]:
        # A CPU's dropout is an operator of ours, so there nothing is gained by drawing otherwise.
        draws_as_eager = self.mode is Mode.COMPARABLE or not cuda.is_gpu(self._device)
        if (key, draws_as_eager) not in self._compiled:
            options: dict[str, Any] = {"fallback_random": draws_as_eager}
            self._compiled[key, draws_as_eager] = torch.compile(function, dynamic=True, options=options)
        return self._compiled[key, draws_as_eager]
