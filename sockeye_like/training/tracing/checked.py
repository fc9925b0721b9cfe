"""Tracing a model that someone else has written, and telling whether a trace computes what its model does.

A trace holds tensor operations and nothing else. So the model is first watched for anything else that it does, the
trace is then compared with it, and a batch for which something else has changed goes through the model itself.
"""

import gc
import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sockeye_like.core.protocols import Inputs, call_with
from sockeye_like.device import cuda
from sockeye_like.device.rng import restoring_buffers
from sockeye_like.device.torch_compat import hooks_of, map_leaves, tensors_in
from sockeye_like.process.logs import worker_logger

Tracer = Callable[[nn.Module, tuple[Tensor, ...]], nn.Module]

_PLAIN = (bool, int, float, str, type(None), np.generic)


class UnfaithfulTrace(Exception):
    """The graph would not compute what the model does."""


@dataclass(frozen=True)
class PassResults:
    """Gradients count too, since a trace may drop hooks, `no_grad` blocks and custom backward passes."""

    outputs: list[Tensor]
    gradients: list[Tensor]

    @classmethod
    def through(cls, forward: Callable[..., Any], model: nn.Module, inputs: Sequence[Tensor]) -> "PassResults":
        """Each pass starts from the same random state, and so draws the same dropout masks."""
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        with cuda.restoring_random_state(tensor.device for tensor in inputs), restoring_buffers(model):
            outputs = tensors_in(forward(*(tensor.clone() for tensor in inputs)))
            total = sum(output.float().sin().mean() for output in outputs if output.requires_grad)
            gradients = torch.autograd.grad(total, weights, allow_unused=True) if isinstance(total, Tensor) else ()
            return cls(
                [tensor.detach().clone() for tensor in outputs], [tensor for tensor in gradients if tensor is not None]
            )

    def is_close_to(self, expected: "PassResults") -> bool:
        # Gradients are compared as one vector, since one that should be zero is all rounding error on a GPU.
        return (
            len(self.outputs) == len(expected.outputs)
            and all(_is_close([output], [other]) for output, other in zip(self.outputs, expected.outputs, strict=True))
            and _is_close(self.gradients, expected.gradients)
        )


def checked_trace(tracer: Tracer, model: nn.Module, example: Inputs) -> nn.Module:
    """Inputs and outputs may be nested tuples, lists and dictionaries, which the tracers themselves do not all take."""
    _refuse_hooks(model)
    _refuse_objects(example, _PLAIN, "takes")
    flat = _OnTensors(model, _outline(example))
    # A tensor that is given twice would become one input of the graph.
    tensors = tuple(tensor.clone() for tensor in tensors_in(example))
    outputs = _watched_pass(model, lambda: _filled(flat.outline, (tensor.clone() for tensor in tensors)))
    _refuse_objects(outputs, (type(None),), "returns")
    outputs = _outline(outputs)
    trace = tracer(flat, tuple(tensor.clone() for tensor in tensors))
    if not PassResults.through(trace, model, tensors).is_close_to(PassResults.through(flat, model, tensors)):
        raise UnfaithfulTrace("its outputs or gradients differ in the trace")
    return _GuardedTrace(model, trace, flat.outline, outputs)


class _OnTensors(nn.Module):
    """What is traced: the model, with a flat tuple of tensors on either side."""

    def __init__(self, model: nn.Module, outline: Inputs) -> None:
        super().__init__()
        self.model, self.outline = model, outline

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors_in(call_with(self.model, _filled(self.outline, tensors))))


class _GuardedTrace(nn.Module):
    def __init__(self, model: nn.Module, trace: nn.Module, inputs: Inputs, outputs: Any) -> None:
        super().__init__()
        self.model = model
        # Only its function is kept, so that DDP finds each parameter once.
        self._trace = trace.forward
        # As text, the order of a dictionary's keys counts too.
        self._inputs, self._outputs = repr(inputs), outputs
        self._settings = [
            (module, name, value)
            for module in model.modules()
            for name, value in _direct_attributes(module).items()
            if isinstance(value, (Tensor, *_PLAIN))
        ]
        self._has_told = False

    def forward(self, *arguments: Any, **named: Any) -> Any:
        inputs = named or arguments
        change = self._change(inputs)
        if change is None:
            return _filled(self._outputs, self._trace(*tensors_in(inputs)))
        if not self._has_told:
            self._has_told = True
            worker_logger.info("%s changed since the trace was made. Such batches run eagerly.", change)
        return self.model(*arguments, **named)

    def _change(self, inputs: Inputs) -> str | None:
        if repr(_outline(inputs)) != self._inputs:
            return "The keys or plain values among the model's inputs have"
        for module, name, value in self._settings:
            if not _is_same(getattr(module, name, None), value):
                return f"{type(module).__name__}.{name} has"
        return None


def _outline(tree: Any) -> Any:
    return map_leaves(lambda leaf: ... if isinstance(leaf, Tensor) else leaf, tree)


def _filled(outline: Any, tensors: Iterable[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_leaves(lambda leaf: next(remaining) if leaf is ... else leaf, outline)


def _refuse_objects(tree: Any, allowed: tuple[type, ...], verb: str) -> None:
    def check(leaf: Any) -> Any:
        if not isinstance(leaf, (Tensor, *allowed)):
            raise UnfaithfulTrace(f"it {verb} a value of type {type(leaf).__name__}, which a trace would freeze")
        return leaf

    map_leaves(check, tree)


def _refuse_hooks(model: nn.Module) -> None:
    for module in model.modules():
        # torch's hooks, as for weight norm, only compute a weight.
        if any(not type(hook).__module__.startswith("torch.") for hook in hooks_of(module)):
            raise UnfaithfulTrace(f"a trace would not call the hooks of its {type(module).__name__}")


def _watched_pass(model: nn.Module, make_inputs: Callable[[], Inputs]) -> Any:
    """Returns the outputs. The first pass is not watched, since it may fill caches."""
    call_with(model, make_inputs())
    generators = _generators()
    states, attributes = list(map(_state_of, generators)), _attributes(model)
    outputs = call_with(model, make_inputs())
    if states != list(map(_state_of, generators)):
        raise UnfaithfulTrace("it draws random numbers from Python or NumPy, which a trace would freeze")
    for (module, name), now in _attributes(model).items():
        before = attributes.get((module, name), [])
        if len(before) != len(now) or not all(map(_is_same, before, now)):
            raise UnfaithfulTrace(f"each pass changes {type(module).__name__}.{name}, which a trace would not do")
    return outputs


def _generators() -> list[Any]:
    """Every random generator that exists, since a model may keep one anywhere."""
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    found = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), kinds)]
    return [random, np.random, *(candidate for candidate in found if not isinstance(candidate, random.SystemRandom))]


def _state_of(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    is_legacy = hasattr(generator, "get_state")
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return map_leaves(lambda leaf: leaf.tobytes() if isinstance(leaf, np.ndarray) else leaf, state)


def _attributes(model: nn.Module) -> dict[tuple[nn.Module, str], list[Any]]:
    """For each attribute of each module: its members if it is a container, and otherwise its value alone."""
    found = {}
    for module in model.modules():
        for name, value in _direct_attributes(module).items():
            members = list(value.values()) if isinstance(value, Mapping) else value
            found[module, name] = list(members) if isinstance(members, list | tuple | deque) else [members]
    return found


def _direct_attributes(module: nn.Module) -> dict[str, Any]:
    attributes = vars(module) | dict(module.named_buffers(recurse=False))
    attributes.pop("_buffers", None)
    if hooks_of(module):
        # torch's hooks compute `weight` anew in each pass, from parameters such as `weight_v` or `weight_orig`.
        for name, _ in module.named_parameters(recurse=False):
            attributes.pop(name.rpartition("_")[0], None)
    return attributes


def _is_same(value: Any, other: Any) -> bool:
    return value is other or (isinstance(value, _PLAIN) and isinstance(other, _PLAIN) and bool(value == other))


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Takes the tensors as one vector. It is infinite if shapes differ, or if only an expected number is finite."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return math.inf
    error = size = 0.0
    for pair in zip(found, expected, strict=True):
        actual, wanted = (tensor.to_dense().float() for tensor in pair)
        error += float((actual - wanted).where(wanted.isfinite(), 0).nan_to_num(math.inf).norm()) ** 2
        size += float(wanted.nan_to_num(0, 0, 0).norm()) ** 2
    return math.sqrt(error / size) if size else math.inf if error else 0.0


def _is_close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    # On a CPU the same kernels give the same bits. A GPU adds up in any order, perhaps in half precision.
    return relative_error(found, expected) <= (1e-5 if all(tensor.is_cpu for tensor in found) else 2e-2)
