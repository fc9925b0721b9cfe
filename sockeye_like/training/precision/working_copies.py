"""The half-precision weights that a model computes with at level O2, and the way back to float32."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from sockeye_like.runtime.compat import copy_each


def put_in_copies(model: nn.Module, dtype: torch.dtype) -> dict[Tensor, Tensor]:
    """Replace the model's trainable parameters by copies in `dtype`. Returns the master of each copy."""
    copy_of = {master: nn.Parameter(master.detach().to(dtype)) for master in model.parameters() if master.requires_grad}
    for module in model.modules():
        for name, master in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if master in copy_of:
                setattr(module, name, copy_of[master])
    return {copy: master for master, copy in copy_of.items()}


class WorkingCopies:
    """Half-precision parameters that stand in a model for their float32 masters.

    Frozen parameters need no master, and are rounded in place. Only if that loses bits is the original kept, in the
    host's memory. Most large models are published in bfloat16, and lose none.
    """

    def __init__(self, model: nn.Module, master_of: Mapping[Tensor, Tensor], dtype: torch.dtype) -> None:
        self._master_of, self._dtype = master_of, dtype
        self._places = [
            (module, name, parameter)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in master_of
        ]
        frozen = [one for one in model.parameters() if not one.requires_grad and one.is_floating_point()]
        self._frozen_types = {parameter: parameter.dtype for parameter in frozen if parameter.dtype != dtype}
        self._originals: dict[Tensor, Tensor] = {}
        self._round_frozen()

    @torch.no_grad()
    def refresh(self) -> None:
        if self._master_of:
            copy_each(list(self._master_of), list(self._master_of.values()))

    def move_gradients_to_masters(self) -> None:
        """After each backward pass: a sum in bfloat16 drops whatever is 256 times smaller than itself."""
        empty, first = [], []
        for copy, master in self._master_of.items():
            gradient, copy.grad = copy.grad, None
            if gradient is not None and master.grad is not None:
                master.grad.add_(gradient)
            elif gradient is not None:
                master.grad = torch.empty_like(master)
                empty.append(master.grad)
                first.append(gradient)
        if first:
            copy_each(empty, first)

    def put_masters_back(self) -> None:
        for module, name, copy in self._places:
            setattr(module, name, self._master_of[copy])
        for parameter, dtype in self._frozen_types.items():
            parameter.data = self._originals.get(parameter, parameter.data).to(parameter.device, dtype)
        self._originals.clear()

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """The trace and DDP hold the copies themselves, so they do not notice."""
        self.put_masters_back()
        try:
            yield
        finally:
            for module, name, copy in self._places:
                setattr(module, name, copy)
            self.refresh()
            self._round_frozen()

    def _round_frozen(self) -> None:
        for parameter in self._frozen_types:
            rounded = parameter.data.to(self._dtype)
            if not torch.equal(rounded.to(parameter.dtype), parameter.data):
                self._originals[parameter] = parameter.data.cpu()
            parameter.data = rounded
