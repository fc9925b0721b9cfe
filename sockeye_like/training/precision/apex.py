"""Level O2 through NVIDIA's Apex, for those who still have a build with ``apex.amp``."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.device import cuda
from sockeye_like.training.optim.optimizers import parameters_of
from sockeye_like.training.precision.modes import Precision, WorkingCopies


def import_amp() -> Any:
    try:
        return importlib.import_module("apex.amp")
    except Exception as error:
        raise refusal(_why_not(error)) from error


def require_gpu(device: torch.device) -> None:
    if not cuda.is_gpu(device):
        raise refusal("Apex needs a CUDA GPU, and this run is on the CPU")


def refusal(reason: str) -> UserError:
    return UserError(f"--apex-amp cannot run: {reason}. --amp --amp-level O2 does the same without Apex.")


def _why_not(error: Exception) -> str:
    spec = importlib.util.find_spec("apex")
    if spec is None:
        return "NVIDIA's Apex is not installed (and the package named apex on PyPI is not it)"
    folders = [Path(folder) for folder in spec.submodule_search_locations or []]
    if any((folder / "amp").is_dir() or (folder / "amp.py").exists() for folder in folders):
        return f"importing apex.amp fails with {type(error).__name__}: {error}"
    if spec.origin and b"pyramid" in Path(spec.origin).read_bytes():
        return "the installed apex is PyPI's unrelated toolkit for Pyramid web sites, not NVIDIA's"
    return "this Apex has no apex.amp, which NVIDIA removed in May 2025"


class ApexO2(Precision):
    description = "float16 with loss scaling, through Apex (O2)"
    is_float16 = True

    def __init__(self, amp: Any) -> None:
        self._amp = amp
        #: Apex's state at the start of the present update
        self._state: dict[str, Any] = {"loss_scaler0": {"loss_scale": 1.0}}

    @property
    def scale(self) -> float:
        """The scale of the present update. Apex changes its scale as soon as the last backward pass has ended."""
        return float(self._state["loss_scaler0"]["loss_scale"])

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        # Apex halves every parameter and buffer, makes masters only of what is trained, and makes those and the
        # optimizer's state from the rounded values. So the exact ones are kept here, and put back.
        exact = {tensor: tensor.detach().clone() for tensor in (*model.parameters(), *model.buffers())}
        trained = parameters_of(optimizer)
        state = optimizer.state_dict()
        self._unpatched = dict(vars(optimizer))
        self._amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
        # The masters are made on first use.
        optimizer.zero_grad()
        super().attach(model, optimizer)
        for buffer in model.buffers():
            buffer.data = exact[buffer]
        master_of = {
            parameter: master
            for parameter, master in zip(trained, self.masters, strict=True)
            if master is not parameter
        }
        for copy, master in master_of.items():
            # A module takes only Parameters. One that merely shared the master's memory would part from it when a
            # recurrent layer packs its weights for cuDNN.
            torch.utils.swap_tensors(master, nn.Parameter(exact[copy]))
        frozen = [
            parameter
            for parameter in model.parameters()
            if parameter not in master_of and parameter.dtype != exact[parameter].dtype
        ]
        for parameter in frozen:
            parameter.data = exact[parameter]
        # Loading casts each value to its parameter's type, so all must be float32 again.
        optimizer.load_state_dict(state)
        self._copies = WorkingCopies(model, master_of, torch.float16)
        self._state = self._amp.state_dict()

    def detach(self) -> None:
        vars(self.model).pop("forward")
        self._copies.put_masters_back()
        # Apex's methods would go on writing to the copies, and it refuses an optimizer that still bears its mark.
        patched = vars(self.optimizer)
        for name in patched.keys() - self._unpatched.keys():
            del patched[name]
        if "step" in self._unpatched:
            patched["step"] = self._unpatched["step"]

    @contextlib.contextmanager
    def scaling(self, loss: Tensor, last_of_update: bool) -> Iterator[Tensor]:
        with self._amp.scale_loss(loss, self.optimizer, delay_unscale=not last_of_update) as scaled:
            yield scaled

    def unscale(self) -> bool:
        # Leaving scale_loss has unscaled; after an overflow it lowers the scale and leaves the gradients unfinished.
        return self._current_scale() >= self.scale

    def step(self, usable: Tensor) -> None:
        # After an overflow Apex replaces the next step by one that does nothing, which must be used up now.
        super().step(usable | (self._current_scale() < self.scale))
        self._state = self._amp.state_dict()

    def abandon_update(self) -> None:
        """Workers that have come to the end of the update must not differ from one that has not."""
        if self._current_scale() < self.scale:
            self.optimizer.step()
        if self._amp.state_dict() != self._state:
            self._amp.load_state_dict(self._state)
        super().abandon_update()

    @contextlib.contextmanager
    def as_float32(self) -> Iterator[None]:
        casting_forward = vars(self.model).pop("forward")
        try:
            with self._copies.set_aside():
                yield
        finally:
            vars(self.model)["forward"] = casting_forward

    def state_dict(self) -> dict[str, Any]:
        return {"apex": dict(self._amp.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "apex" in state:
            self._amp.load_state_dict(state["apex"])
            self._state = self._amp.state_dict()

    def _current_scale(self) -> float:
        return float(self._amp.state_dict()["loss_scaler0"]["loss_scale"])
