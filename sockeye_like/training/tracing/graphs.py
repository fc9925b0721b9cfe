"""Whole passes, forward and backward, as CUDA graphs. To autograd, and so to DDP, each is one operator."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sockeye_like.core.protocols import Loss, TensorBatch, expected_gradient
from sockeye_like.device import cuda
from sockeye_like.device.torch_compat import copy_each, scaled_each
from sockeye_like.training.precision.modes import places_of


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    #: The loss's total and its negative log-likelihood
    sums: Tensor


class PassGraphs:
    """A graph for each shape. They share their memory, and all leave their gradients in the same tensors."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._gradients = [torch.empty_like(weight) for weight in self._weights]
        self._expected = torch.ones((), device=device)
        self._held, self._addresses = [*model.parameters(), *model.buffers()], list[int]()

    def loss(self, run: Callable[[Any], Loss], batch: TensorBatch) -> Loss:
        # A graph holds addresses, and a checkpoint moves frozen weights that are kept in half precision.
        if (addresses := [tensor.data_ptr() for tensor in self._held]) != self._addresses:
            self._addresses, self._graphs, self._pool = addresses, dict[Any, _Graph](), cuda.GraphPool(self._device)
        tensors = list(vars(batch).values())
        if (shape := tuple(tensor.shape for tensor in tensors)) not in self._graphs:
            self._graphs[shape] = self._capture(run, type(batch)(*(tensor.clone() for tensor in tensors)))
        # The gradients are made now, so float16's loss scale is needed now. A dummy batch's 0 could not be divided by.
        graph, expected = self._graphs[shape], expected_gradient() or 1.0
        copy_each(graph.inputs, tensors)
        self._expected.fill_(expected)
        graph.replay()
        total, nll = graph.sums.clone()
        return Loss(_WithGradients.apply(total, self._expected, self._gradients, *self._weights), 0, nll)

    def _capture(self, run: Callable[[Any], Loss], batch: TensorBatch) -> _Graph:
        def whole_pass() -> Tensor:
            with _with_new_leaves(self._model, self._weights) as leaves:
                loss = run(batch)
                copy_each(self._gradients, torch.autograd.grad(loss.total, leaves, self._expected))
            return torch.stack((loss.total, loss.total if loss.nll is None else loss.nll)).detach()

        return _Graph(list(vars(batch).values()), *self._pool.capture(whole_pass))


@contextlib.contextmanager
def _with_new_leaves(model: nn.Module, weights: Sequence[Tensor]) -> Iterator[list[nn.Parameter]]:
    """They share the weights' memory. DDP has tied the weights themselves to a stream that a capture must not touch."""
    leaves = {weight: nn.Parameter(weight.detach()) for weight in weights}
    places = places_of(model, leaves)
    try:
        for module, name, weight in places:
            setattr(module, name, leaves[weight])
        yield list(leaves.values())
    finally:
        for place in places:
            setattr(*place)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, expected: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.expected, ctx.gradients = expected, gradients
        return total.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        # The factor is 1, or 0 for a dummy batch. It also makes copies, since the next replay overwrites these.
        return None, None, None, *scaled_each(ctx.gradients, incoming / ctx.expected)
