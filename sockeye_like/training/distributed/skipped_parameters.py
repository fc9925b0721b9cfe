"""Backward passes that leave parameters out, and other ones on each worker."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from sockeye_like.core.protocols import is_dummy_batch
from sockeye_like.training.distributed.workers import Workers


def nodes_behind(tensors: Iterable[Tensor]) -> set[Any]:
    """Those of their autograd graph."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen: set[Any] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen


class ParameterUse:
    """Finds the parameters that no batch of an update has used. As in a single process, they must get no gradient.

    With a gradient of zero, momentum and weight decay would still move them.
    """

    def __init__(self, parameters: Iterable[Tensor], workers: Workers) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._workers = workers
        self._used = set[Tensor]()

    def backward(self, loss: Tensor, leaves: Mapping[Tensor, Tensor]) -> list[Tensor]:
        """`leaves` has the tensor that stands for each parameter in the graph. Returns the parameters not reached."""
        reached = set[Tensor]()

        def note(parameter: Tensor, gradient: Tensor | None) -> None:
            reached.add(parameter)
            if gradient is not None and not is_dummy_batch():
                self._used.add(parameter)

        with contextlib.ExitStack() as hooks:
            for parameter, leaf in leaves.items():
                hooks.enter_context(leaf.register_hook(functools.partial(note, parameter)))
            loss.backward()
        return [parameter for parameter in self.parameters if parameter not in reached]

    def unused_everywhere(self) -> set[Tensor]:
        """Every worker calls this at the end of an update."""
        users = self._workers.gather_numbers([one in self._used for one in self.parameters]).sum(0).tolist()
        self._used.clear()
        return {parameter for parameter, count in zip(self.parameters, users, strict=True) if not count}
