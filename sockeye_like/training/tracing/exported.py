"""Tracing with torch.export, for the releases of torch that have no torch.jit.trace.

torch's own guards cannot be used: most come from its choice of kernels and would reject shapes that the graph handles
well. Without them a graph could be wrong in silence, so three checks take their place:

1. While tracing, the model's Python code must not branch on a size or turn one into a plain number.
2. After tracing, the graph's outputs and gradients must equal the eager model's on other shapes.
3. In training, a batch whose shape the graph was not made for goes through the eager model.
"""

import contextlib
import functools
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sockeye_like.device.rng import restoring_buffers
from sockeye_like.process.logs import worker_logger
from sockeye_like.training.tracing.checked import PassResults, UnfaithfulTrace

Tensors = tuple[Tensor, ...]

_ROWS, _POSITIONS = 0, 1
_AMPLE_FRAMES = 64


def export_trace(model: nn.Module, example: Tensors) -> nn.Module:
    example = _widened(model, example)
    try:
        return _verified_export(model, example)
    except UnfaithfulTrace:
        # Subsampling may have left one frame of a short recording, and that size was taken for a constant.
        longer = tuple(
            _resized(tensor, _POSITIONS, _AMPLE_FRAMES) if _is_short(tensor) else tensor for tensor in example
        )
        if any(map(_is_short, example)):
            with contextlib.suppress(Exception):
                return _verified_export(model, longer)
        raise


def _is_short(frames: Tensor) -> bool:
    return frames.is_floating_point() and frames.ndim > 2 and frames.size(_POSITIONS) < _AMPLE_FRAMES


def _verified_export(model: nn.Module, example: Tensors) -> nn.Module:
    # torch.export takes a size of 0 or 1 for a constant. It finds out by itself which others the weights fix.
    axes = [{axis: torch.export.Dim.AUTO for axis, size in enumerate(tensor.shape) if size > 1} for tensor in example]
    with _silenced():
        program = torch.export.export(_Entry(model), (list(example),), dynamic_shapes=(axes,), strict=False)
        trace = _ExportedTrace(model, program)
    _compare_with_eager(trace, example)
    return trace


class _Entry(nn.Module):
    """What is exported. It gives every model the same signature."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: list[Tensor]) -> Any:
        with _OpaqueRecurrence(), _refusing_frozen_sizes():
            return self.model(*inputs)


class _ExportedTrace(nn.Module):
    def __init__(self, model: nn.Module, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.model = model
        module = program.module(check_guards=False)
        #: For each input, its sizes: a number where the graph has fixed it, and otherwise the name of a symbol
        self._shapes = [
            [int(size) if str(size).isdigit() else str(size) for size in node.meta["val"].shape]
            for node in module.graph.find_nodes(op="placeholder")
        ]
        for part in module.modules():
            if isinstance(part, torch.fx.GraphModule):
                _finish_graph(part)
        # Only its function is kept, so that DDP finds each parameter once, and in the model's order.
        self.graph: Callable[[list[Tensor]], Any] = module.forward
        self._has_told = False

    def forward(self, *inputs: Tensor) -> Any:
        if self.fits(inputs):
            return self.graph(list(inputs))
        if not self._has_told:
            self._has_told = True
            worker_logger.info("The trace does not fit inputs of shape %s. Such batches run eagerly.", _shape(inputs))
        return self.model(*inputs)

    def fits(self, inputs: Tensors) -> bool:
        if [tensor.ndim for tensor in inputs] != [len(shape) for shape in self._shapes]:
            return False
        symbols: dict[str, int] = {}
        return all(
            size == (known if isinstance(known, int) else symbols.setdefault(known, size))
            for tensor, shape in zip(inputs, self._shapes, strict=True)
            for size, known in zip(tensor.shape, shape, strict=True)
        )


def _finish_graph(module: torch.fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.target is torch.ops.sockeye_like.recurrence.default:
            node.target = _run_recurrence
        elif "assert_tensor_metadata" in str(node.target):
            # These check the type before each cast. They cost time, and autocast may rightly choose another.
            module.graph.erase_node(node)
    module.recompile()


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """torch.export warns about its own insides, and logs and prints whole graphs when it fails."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(contextlib.redirect_stderr(io.StringIO()))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        yield


# Sizes in Python code

_CONVERSIONS = {
    torch.SymBool: ("__bool__", "__int__"),
    torch.SymInt: ("__bool__", "__int__", "__index__"),
    torch.SymFloat: ("__bool__", "__int__", "__float__"),
}


@contextlib.contextmanager
def _refusing_frozen_sizes() -> Iterator[None]:
    """Raises where code outside torch reads a symbolic size as a plain value. torch.jit.trace warns of the same."""
    places: list[str] = []

    def watched(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(convert)
        def conversion(size: Any) -> Any:
            caller = sys._getframe(1)
            if caller.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "sympy"):
                places.append(f"{caller.f_code.co_filename}, line {caller.f_lineno}")
            return convert(size)

        return conversion

    with contextlib.ExitStack() as undo:
        for kind, names in _CONVERSIONS.items():
            for name in filter(vars(kind).__contains__, names):
                undo.callback(setattr, kind, name, getattr(kind, name))
                setattr(kind, name, watched(getattr(kind, name)))
        yield
    if places:
        raise UnfaithfulTrace(f"a trace would freeze the size that is tested or used as a Python number in {places[0]}")


# Recurrent layers. torch.export would fix their number of positions, so it records a placeholder.

_RECURRENCES = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "rnn_tanh", torch.rnn_relu: "rnn_relu"}


def _run_recurrence(
    kind: str,
    states: Tensor,
    first: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    two_way: bool,
    batch_first: bool,
) -> list[Tensor]:
    settings = has_biases, layers, dropout, training, two_way, batch_first
    return list(getattr(torch, kind)(states, first if kind == "lstm" else first[0], weights, *settings))


def _recurrence_shapes(_: str, states: Tensor, first: list[Tensor], *settings: Any) -> list[Tensor]:
    two_way = settings[-2]
    output = states.new_empty((*states.shape[:2], first[0].shape[2] * (2 if two_way else 1)))
    return [output, *(state.new_empty(state.shape) for state in first)]


_recurrence = torch.library.custom_op("sockeye_like::recurrence", _run_recurrence, mutates_args=())
_recurrence.register_fake(_recurrence_shapes)


class _OpaqueRecurrence(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # A packed sequence comes in another form, whose fourth argument is the weights.
        if func in _RECURRENCES and isinstance(args[3], bool):
            states, first, *others = args
            first = [first] if isinstance(first, Tensor) else list(first)
            return tuple(_recurrence(_RECURRENCES[func], states, first, *others))
        return func(*args, **kwargs or {})


# Other shapes


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """The tensor is cut short or repeated, so that its values stay valid."""
    if not tensor.size(axis):
        return tensor.new_zeros((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]))
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.size(axis))


def _with_size(inputs: Tensors, axis: int, old: int, new: int) -> Tensors:
    """Inputs that have the same size on `axis` are taken to belong together."""
    return tuple(
        _resized(tensor, axis, new) if tensor.ndim > axis and tensor.size(axis) == old else tensor for tensor in inputs
    )


def _widened(model: nn.Module, example: Tensors) -> Tensors:
    """Returns the example with at least two rows and two positions, as far as the model takes them."""
    # A tensor that is given twice would become one input of the graph.
    example = tuple(tensor.clone() for tensor in example)
    for axis in (_ROWS, _POSITIONS):
        narrow = [index for index, tensor in enumerate(example) if tensor.ndim > axis and tensor.size(axis) < 2]
        # All at once, or else one by one: some may have a single feature there, and not a single position.
        for chosen in (narrow, *([index] for index in narrow)):
            if any(example[index].size(axis) < 2 for index in chosen):
                wider = tuple(
                    _resized(tensor, axis, 2) if index in chosen else tensor for index, tensor in enumerate(example)
                )
                with contextlib.suppress(Exception), restoring_buffers(model):
                    model(*wider)
                    example = wider
    return example


def _other_shapes(example: Tensors) -> Iterator[Tensors]:
    """Inputs of other shapes, with few rows to be quick. They are guesses, and the model may refuse some."""
    rows = next((len(tensor) for tensor in example if tensor.ndim), 0)
    yield _with_size(example, _ROWS, rows, 1)
    few = _with_size(example, _ROWS, rows, 2 if rows == 3 else 3)
    yield few
    # On a GPU, a guess that indexes past the end of a table could not be caught: it ends the process.
    if all(tensor.is_cpu for tensor in example):
        for positions in sorted({tensor.size(_POSITIONS) for tensor in few if tensor.ndim > _POSITIONS}):
            yield _with_size(few, _POSITIONS, positions, 1)
            yield _with_size(few, _POSITIONS, positions, positions + 9)


def _compare_with_eager(trace: _ExportedTrace, example: Tensors) -> None:
    def compare(inputs: Tensors, expected: PassResults) -> None:
        if not PassResults.through(lambda *given: trace.graph(list(given)), trace.model, inputs).is_close_to(expected):
            raise UnfaithfulTrace(f"its outputs or gradients differ in the trace, on inputs of shape {_shape(inputs)}")

    compared = False
    for inputs in _other_shapes(example):
        try:
            expected = PassResults.through(trace.model, trace.model, inputs)
        except Exception:
            continue
        if trace.fits(inputs):
            compare(inputs, expected)
            compared = True
        elif all(size > 1 for tensor, given in zip(inputs, example, strict=True) for size in _changed(tensor, given)):
            raise UnfaithfulTrace(f"the trace is fixed to sizes that inputs of shape {_shape(inputs)} do not have")
    if not compared:
        compare(example, PassResults.through(trace.model, trace.model, example))


def _changed(tensor: Tensor, other: Tensor) -> list[int]:
    """The sizes in which they differ. An eager model also takes a 1 by broadcasting, which says nothing of a trace."""
    return [size for pair in zip(tensor.shape, other.shape, strict=True) if pair[0] != pair[1] for size in pair]


def _shape(inputs: Tensors) -> str:
    return " and ".join(" x ".join(map(str, tensor.shape)) for tensor in inputs)
