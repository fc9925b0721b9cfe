"""The number types of a training step. Whatever they are, the optimizer and the saved weights are float32."""

import contextlib
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.core.protocols import Inputs
from sockeye_like.device import cuda
from sockeye_like.device.devices import has_bfloat16
from sockeye_like.device.torch_compat import copy_each, map_leaves, step_if
from sockeye_like.training.optim.optimizers import parameters_of


def places_of(model: nn.Module, parameters: Container[Tensor]) -> list[tuple[nn.Module, str, Tensor]]:
    """Each module and name under which the model has one of them. A tied parameter has several."""
    return [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if parameter in parameters
    ]


def norms_with_statistics(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if getattr(module, "track_running_stats", False)]


def _batch_norm_parameters(model: nn.Module) -> set[Tensor]:
    """They are not halved, since torch's kernel needs them in the type of the running statistics."""
    return {parameter for norm in norms_with_statistics(model) for parameter in norm.parameters(recurse=False)}


def put_in_copies(model: nn.Module, dtype: torch.dtype) -> dict[Tensor, Tensor]:
    """Replace the model's trainable parameters by copies in `dtype`. Returns the master of each copy."""
    exact = _batch_norm_parameters(model)
    copy_of: dict[Tensor, Tensor] = {
        master: nn.Parameter(master.detach().clone() if master in exact else master.detach().to(dtype))
        for master in model.parameters()
        if master.requires_grad
    }
    for module, name, master in places_of(model, copy_of):
        setattr(module, name, copy_of[master])
    return {copy: master for master, copy in copy_of.items()}


class WorkingCopies:
    """Half-precision parameters that stand in a model for their float32 masters.

    Frozen parameters need no master, and are rounded in place. Only if that loses bits is the original kept, in the
    host's memory. Most large models are published in bfloat16, and lose none.
    """

    def __init__(self, model: nn.Module, master_of: Mapping[Tensor, Tensor], dtype: torch.dtype) -> None:
        self._master_of, self._dtype = master_of, dtype
        self._places = places_of(model, master_of)
        exact = _batch_norm_parameters(model)
        frozen = [
            parameter
            for parameter in model.parameters()
            if not parameter.requires_grad and parameter.is_floating_point() and parameter not in exact
        ]
        self._frozen_types = {parameter: parameter.dtype for parameter in frozen if parameter.dtype != dtype}
        self._originals: dict[Tensor, Tensor] = {}
        self._round_frozen()

    @torch.no_grad()
    def refresh(self) -> None:
        if self._master_of:
            copy_each(list(self._master_of), list(self._master_of.values()))

    def move_gradients_to_masters(self) -> None:
        """Call it after each backward pass: a sum in bfloat16 drops whatever is 256 times smaller than itself."""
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


class Precision:
    """Plain float32, and the base class of every other precision."""

    description = "float32"
    is_float16 = False
    #: What a sharded model's weights are gathered as, if not as they are
    weight_type: torch.dtype | None = None
    #: The model's half-precision parameters whose gradients are summed on a float32 master, and those masters
    master_of: Mapping[Tensor, Tensor] = {}

    @property
    def scale(self) -> float:
        """The loss scale, which only float16 needs."""
        return 1.0

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Call it once, before tracing."""
        self.model = model
        self.optimizer = optimizer
        #: What the optimizer updates, and whose gradients are clipped
        self.masters = parameters_of(optimizer)

    def detach(self) -> None:
        """At the end, leave the model with its float32 weights."""

    def cast_inputs(self, inputs: Inputs) -> Inputs:
        return inputs

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        """Wraps the forward pass and the loss."""
        return contextlib.nullcontext()

    def scaling(self, loss: Tensor, last_of_update: bool) -> contextlib.AbstractContextManager[Tensor]:
        """Wraps the backward pass, and gives the loss to start that from."""
        return contextlib.nullcontext(loss)

    def unscale(self) -> bool:
        """Leave true gradients on the masters. False means that they are known to have overflowed."""
        return True

    def step(self, usable: Tensor) -> None:
        step_if(self.optimizer, usable)
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for tensor in (*self.masters, *self.master_of.values(), *self.model.parameters()):
            tensor.grad = None

    def abandon_update(self) -> None:
        """Forget the passes since the last step."""
        self.clear_gradients()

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
        # Left to torch, recurrent layers work in float16 on a GPU, and in bfloat16 on a CPU that has it.
        working = torch.float16 if cuda.is_gpu(self._device) else torch.bfloat16 if has_bfloat16(self._device) else None
        if self._dtype != working:
            self._undo.callback(cuda.recurrent_layers_follow_autocast(self._device))

    def detach(self) -> None:
        self._undo.close()

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        # With its cache on, a trace would keep the cast of the first weights forever.
        return torch.autocast(self._device.type, self._dtype, cache_enabled=False)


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
    """Level O2: the model holds half-precision weights, and the optimizer their float32 masters and gradients."""

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().attach(model, optimizer)
        self.master_of = put_in_copies(model, self._dtype)
        self._copies = WorkingCopies(model, self.master_of, self._dtype)

    def detach(self) -> None:
        self._copies.put_masters_back()

    @contextlib.contextmanager
    def scaling(self, loss: Tensor, last_of_update: bool) -> Iterator[Tensor]:
        with super().scaling(loss, last_of_update) as scaled:
            yield scaled
        self._copies.move_gradients_to_masters()

    def step(self, usable: Tensor) -> None:
        super().step(usable)
        self._copies.refresh()

    def as_float32(self) -> contextlib.AbstractContextManager[Any]:
        return self._copies.set_aside()
