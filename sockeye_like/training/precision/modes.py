"""The number types of a training step. Whatever they are, the optimizer and the saved weights are float32."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.core.protocols import Inputs
from sockeye_like.runtime import cuda
from sockeye_like.runtime.compat import copy_each, map_leaves, step_if
from sockeye_like.training.distributed.parallelism import parameters_of


class Precision:
    """Plain float32, and the base class of every other precision."""

    description = "float32"
    is_float16 = False
    #: What a sharded model's weights are gathered as, if not as they are
    weight_type: torch.dtype | None = None

    @property
    def scale(self) -> float:
        """The loss scale, which only float16 needs."""
        return 1.0

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Once, before tracing."""
        self.model = model
        self.optimizer = optimizer
        #: What the optimizer updates, and whose gradients are clipped
        self.masters = parameters_of(optimizer)

    def detach(self) -> None:
        """At the end, leave the model with its float32 weights."""

    def cast_inputs(self, inputs: Inputs) -> Inputs:
        return inputs

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        """Around the forward pass and the loss."""
        return contextlib.nullcontext()

    def scaling(self, loss: Tensor, last_of_update: bool) -> contextlib.AbstractContextManager[Tensor]:
        """Around the backward pass. It gives the loss to start that from."""
        return contextlib.nullcontext(loss)

    def unscale(self) -> bool:
        """Leave true gradients on the masters. False means that they are known to have overflowed."""
        return True

    def step(self, usable: Tensor) -> None:
        step_if(self.optimizer, usable)
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for tensor in (*self.masters, *self.model.parameters()):
            tensor.grad = None

    def as_float32(self) -> contextlib.AbstractContextManager[Any]:
        """While it lasts the eager model holds the masters: to validate, decode, save or load."""
        return contextlib.nullcontext()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """`state` may stem from another precision."""


class _Half(Precision):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self.is_float16 = dtype == torch.float16
        self._scaler = torch.amp.GradScaler(device.type, enabled=self.is_float16)
        self._known_scale: float | None = None
        self.description = "float16 with loss scaling" if self.is_float16 else "bfloat16"

    @property
    def scale(self) -> float:
        # Reading it waits for a GPU, so that is put off until all of an update's work is queued.
        if self._known_scale is None:
            self._known_scale = self._scaler.get_scale()
        return self._known_scale

    def scaling(self, loss: Tensor, last_of_update: bool) -> contextlib.AbstractContextManager[Tensor]:
        return contextlib.nullcontext(self._scaler.scale(loss))

    def unscale(self) -> bool:
        self._scaler.unscale_(self.optimizer)
        return True

    def step(self, usable: Tensor) -> None:
        super().step(usable)
        self._scaler.update()
        self._known_scale = None

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("scaler"):
            self._scaler.load_state_dict(state["scaler"])
            self._known_scale = None


class Autocast(_Half):
    """Level O1: float32 weights, cast for each operation."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.description += ", autocast (O1)"
        self._undo = contextlib.ExitStack()

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().attach(model, optimizer)
        if not self.is_float16:
            self._undo.callback(cuda.recurrent_layers_follow_autocast(self._device))

    def detach(self) -> None:
        self._undo.close()

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        # With its cache on, a trace would keep the cast of the first weights forever.
        return torch.autocast(self._device.type, self._dtype, cache_enabled=False)


def put_in_copies(model: nn.Module, masters: Iterable[Tensor], dtype: torch.dtype) -> dict[Tensor, Tensor]:
    """Replace these parameters of the model by copies in `dtype`. Returns the master of each copy."""
    copy_of = {master: nn.Parameter(master.detach().to(dtype), master.requires_grad) for master in masters}
    for module in model.modules():
        for name, master in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if master in copy_of:
                setattr(module, name, copy_of[master])
    return {copy: master for master, copy in copy_of.items()}


class WorkingCopies:
    """Half-precision parameters that stand in a model for their float32 masters."""

    def __init__(self, model: nn.Module, master_of: Mapping[Tensor, Tensor]) -> None:
        self.master_of = master_of
        self._places = [
            (module, name, parameter)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in master_of
        ]

    @torch.no_grad()
    def refresh(self, frozen_too: bool = True) -> None:
        pairs = {copy: master for copy, master in self.master_of.items() if master.requires_grad or frozen_too}
        copy_each(list(pairs), list(pairs.values()))

    def put_masters_back(self) -> None:
        for module, name, copy in self._places:
            setattr(module, name, self.master_of[copy])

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


class HalfShards(_Half):
    """Level O2 for a sharded model, whose layers FSDP makes from the float32 shards in half precision."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.weight_type = dtype
        self.description += ", half-precision weights with float32 masters (O2)"

    def cast_inputs(self, inputs: Inputs) -> Inputs:
        def halved(leaf: Any) -> Any:
            return leaf.to(self._dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

        result: Inputs = map_leaves(halved, inputs)
        return result


class HalfWeights(HalfShards):
    """Level O2: the model holds half-precision weights, and the optimizer their float32 masters."""

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().attach(model, optimizer)
        self._copies = WorkingCopies(model, put_in_copies(model, model.parameters(), self._dtype))

    def detach(self) -> None:
        self._copies.put_masters_back()

    def unscale(self) -> bool:
        halves, widened = [], []
        for copy, master in self._copies.master_of.items():
            master.grad = None
            if copy.grad is not None:
                master.grad = torch.empty_like(master)
                halves.append(copy.grad)
                widened.append(master.grad)
        if halves:
            copy_each(widened, halves)
        return super().unscale()

    def step(self, usable: Tensor) -> None:
        super().step(usable)
        self._copies.refresh(frozen_too=False)

    def as_float32(self) -> contextlib.AbstractContextManager[Any]:
        return self._copies.set_aside()
