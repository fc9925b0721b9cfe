"""Backward passes that leave parameters out, and other ones on each worker.

DDP waits for a gradient of every parameter. Its own `find_unused_parameters` looks behind the model's outputs, and so
misses a weight that only the loss uses.
"""

import contextlib
import functools

import torch
from torch import Tensor, nn

from sockeye_like.training.distributed.workers import Workers


class SkippedParameters:
    """Gives each update the gradients that a single process would have: none for a parameter that no batch has used."""

    def __init__(self, module: nn.Module, workers: Workers) -> None:
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._workers = workers
        self._used_in_update = [False] * len(self._parameters)

    def backward(self, loss: Tensor, counts: bool, is_last: bool) -> None:
        """Every worker makes one last pass in each update. A pass of zero weight does not count as a use."""
        reached: set[int] = set()

        def note(index: int, gradient: Tensor | None) -> None:
            reached.add(index)
            self._used_in_update[index] |= counts and gradient is not None

        with contextlib.ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                hooks.enter_context(parameter.register_hook(functools.partial(note, index)))
            loss.backward()
        if not is_last:
            return
        if missed := [parameter for index, parameter in enumerate(self._parameters) if index not in reached]:
            torch.autograd.backward(missed, [parameter.new_zeros(()).expand_as(parameter) for parameter in missed])
        # With a gradient of zero, momentum and weight decay would still move a parameter.
        users = self._workers.gather_numbers(self._used_in_update).sum(0).tolist()
        for parameter, count in zip(self._parameters, users, strict=True):
            if not count:
                parameter.grad = None
        self._used_in_update = [False] * len(self._parameters)
