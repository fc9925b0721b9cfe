"""Finding a model's layers, saving memory by activation checkpointing, and advice for what cannot fit."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from sockeye_like.core.errors import OutOfMemory, UserError
from sockeye_like.core.protocols import Job
from sockeye_like.device import memory
from sockeye_like.device.rng import BufferSnapshot, HostRandomState, restoring_buffers

Forward = Callable[..., Any]


NO_ROOM_FOR_THE_OPTIMIZER = (
    "Out of memory: the weights, their gradients and the optimizer's state do not fit, whatever the batch size. Use "
    "--parallel fsdp on several workers, --lora-rank, or a smaller model."
)


def too_large(rows: int, width: int, job: Job) -> OutOfMemory:
    what = ("one example" if rows == 1 else f"{rows:,} examples") + (f" of length {width:,}" if width > 1 else "")
    shorter = f" For a new run, a lower {job.length_setting} leaves such examples out." if job.length_setting else ""
    return OutOfMemory(
        f"Out of memory on {what}. --amp and --activation-checkpointing save memory, and so does --parallel fsdp on "
        f"several workers. The run resumes with any of these.{shorter}"
    )


def explaining_out_of_memory(rows: int, width: int, job: Job) -> contextlib.AbstractContextManager[None]:
    return memory.explaining_out_of_memory(lambda: str(too_large(rows, width, job)))


@contextlib.contextmanager
def replacing_forwards(forwards: Mapping[nn.Module, Forward | None]) -> Iterator[None]:
    """None stands for the method of the module's class. No module is wrapped, so parameters keep their names."""

    def put_in(methods: Mapping[nn.Module, Forward | None]) -> None:
        for module, forward in methods.items():
            if forward is None:
                vars(module).pop("forward", None)
            else:
                vars(module)["forward"] = forward

    found = {module: vars(module).get("forward") for module in forwards}
    try:
        put_in(forwards)
        yield
    finally:
        put_in(found)


class ActivationCheckpointing:
    """While attached, parts of the model keep no activations, and run again in the backward pass."""

    def __init__(self, model: nn.Module) -> None:
        layers, chains = _parts_to_recompute(model)
        if not layers and not chains:
            raise UserError(
                "--activation-checkpointing found no layers in this model to run again. "
                "Make its layers submodules, best of an nn.ModuleList, or leave the flag out."
            )
        #: How many parts run again
        self.parts = len(layers)
        self._forwards: dict[nn.Module, Forward] = {
            layer: functools.partial(_checkpointed, layer, layer.forward) for layer in layers
        }
        for chain in chains:
            segments = _segments(chain)
            self._forwards[chain] = functools.partial(_in_segments, segments)
            self.parts += len(segments)
        self._originals = {module: vars(module).get("forward") for module in self._forwards}

    def attached(self) -> contextlib.AbstractContextManager[None]:
        return replacing_forwards(self._forwards)

    def detached(self) -> contextlib.AbstractContextManager[None]:
        """For decoders and callbacks: a copy of an attached model would still call the original's layers."""
        return replacing_forwards(self._originals)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The outermost members of the model's module lists."""
    lists = [module for module in model.modules() if _is_list_of_layers(module)]
    members = [layer for stack in lists for layer in _callable_members(stack)]
    # T5's layers hold lists of their own.
    inner = {layer for member in members for layer in member.modules() if layer is not member}
    return [member for member in dict.fromkeys(members) if member not in inner]


def layers_to_shard(model: nn.Module) -> list[nn.Module]:
    """The layers that need their weights only while they are called, and share them with no other part."""
    # A single layer in a list may be an output layer, whose weights the loss reads.
    layers = list(filter(_has_sublayers, layers_of(model)))
    layers = layers or [child for sequence in dict.fromkeys(_outermost_sequences(model)) for child in sequence]

    def uses(module: nn.Module) -> collections.Counter[nn.Parameter]:
        return collections.Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    total = uses(model)
    return [
        layer
        for layer in layers
        if (inside := uses(layer)) and all(total[parameter] == inside[parameter] for parameter in inside)
    ]


def _parts_to_recompute(model: nn.Module) -> tuple[list[nn.Module], list[nn.Sequential]]:
    """Layers that run again one by one, and flat chains that do so in segments. The first rule that finds any wins."""
    # A layer without weights would save nothing, and may overwrite the input that is kept for it.
    if layers := [layer for layer in layers_of(model) if list(layer.parameters())]:
        return layers, []
    blocks: list[nn.Module] = []
    chains: list[nn.Sequential] = []
    for sequence in dict.fromkeys(_outermost_sequences(model)):
        if composite := [child for child in sequence.children() if _has_sublayers(child)]:
            blocks += composite
        else:
            chains.append(sequence)
    if blocks or chains:
        return list(dict.fromkeys(blocks)), chains
    return [child for child in model.children() if list(child.parameters())], []


def _is_list_of_layers(module: nn.Module) -> bool:
    # Weight norm and its like keep their parts in a ModuleList too.
    return isinstance(module, nn.ModuleList) and not isinstance(module, parametrize.ParametrizationList)


def _callable_members(container: nn.Module) -> Iterator[nn.Module]:
    """A member without a forward method, such as a ModuleDict, is never called, but what it holds is."""
    for member in container.children():
        if getattr(member.forward, "__func__", None) is nn.Module.forward:
            yield from _callable_members(member)
        else:
            yield member


def _has_sublayers(module: nn.Module) -> bool:
    return any(name != "parametrizations" for name, _ in module.named_children())


def _outermost_sequences(module: nn.Module) -> Iterator[nn.Sequential]:
    """Only sequences count that have weights and torch's forward method."""
    if isinstance(module, nn.Sequential) and getattr(module.forward, "__func__", None) is nn.Sequential.forward:
        if list(module.parameters()):
            yield module
    else:
        for child in module.children():
            yield from _outermost_sequences(child)


def _segments(chain: nn.Sequential) -> list[nn.Sequential]:
    """Each part keeps its input, so single layers would save nothing. About sqrt(n) segments save the most.

    Later segments start at a layer with weights, since an in-place activation would overwrite the input that is kept.
    """
    layers = list(chain)
    weighted = [index for index, layer in enumerate(layers) if list(layer.parameters())]
    starts = weighted[:: math.ceil(math.sqrt(len(weighted)))]
    if not any(getattr(layer, "inplace", False) for layer in layers[: starts[0]]):
        starts[0] = 0
    bounds = dict.fromkeys([0, *starts, len(layers)])
    return [nn.Sequential(*layers[start:end]) for start, end in itertools.pairwise(bounds)]


def _in_segments(segments: Sequence[nn.Sequential], states: Any) -> Any:
    for segment in segments:
        states = _checkpointed(segment, segment.forward, states) if list(segment.parameters()) else segment(states)
    return states


def _checkpointed(part: nn.Module, forward: Forward, /, *arguments: Any, **named: Any) -> Any:
    if not torch.compiler.is_compiling():
        forward = _with_the_same_draws(forward)
    if list(part.buffers()):
        return _checkpointed_with_buffers(part, forward, *arguments, **named)
    return checkpoint(forward, *arguments, use_reentrant=False, **named)


def _with_the_same_draws(forward: Forward) -> Forward:
    """torch repeats only its own random numbers in the second run."""
    first, runs = HostRandomState(), itertools.count()

    def run(*arguments: Any, **named: Any) -> Any:
        with contextlib.ExitStack() as undo:
            if next(runs):
                undo.callback(HostRandomState().restore)
                first.restore()
            return forward(*arguments, **named)

    return run


def _checkpointed_with_buffers(part: nn.Module, forward: Forward, /, *arguments: Any, **named: Any) -> Any:
    """The second run sees the buffers that the first saw, and leaves no change: batch norm updates only once."""
    before, runs = BufferSnapshot(part), itertools.count()

    def run(*arguments: Any, **named: Any) -> Any:
        if next(runs) == 0:
            return forward(*arguments, **named)
        with restoring_buffers(part):
            before.restore()
            return forward(*arguments, **named)

    # torch.compile would record the first run's branch for both.
    return torch.compiler.disable(checkpoint)(run, *arguments, use_reentrant=False, **named)
