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
from sockeye_like.training.precision.modes import Precision, WorkingCopies


def import_amp() -> Any:
    try:
        return importlib.import_module("apex.amp")
    except Exception as error:
        raise refusal(_why_not(error)) from error


def require_gpu(device: torch.device) -> None:
    if device.type != "cuda":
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

    def attach(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        exact = [parameter.detach().clone() for parameter in parameters]
        self._amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
        # Apex makes its masters on first use, and from the weights that it has already rounded.
        optimizer.zero_grad()
        super().attach(model, optimizer)
        self.masters = list(self._amp.master_params(optimizer))
        for master, values in zip(self.masters, exact, strict=True):
            master.detach().copy_(values)
        # A module takes only Parameters; these share the masters' memory.
        pairs = zip(parameters, self.masters, strict=True)
        self._copies = WorkingCopies(model, {copy: nn.Parameter(master.detach()) for copy, master in pairs})
        self.scale = self._current_scale()

    def detach(self) -> None:
        vars(self.model).pop("forward")
        self._copies.put_masters_back()

    def backward(self, loss: Tensor, last_of_update: bool) -> None:
        with self._amp.scale_loss(loss, self.optimizer, delay_unscale=not last_of_update) as scaled:
            scaled.backward()

    def unscale(self) -> bool:
        # Leaving scale_loss has unscaled; after an overflow it lowers the scale and leaves the gradients unfinished.
        return self._current_scale() >= self.scale

    def step(self, usable: Tensor) -> None:
        # After an overflow Apex replaces the next step by one that does nothing, which must be used up now.
        super().step(usable | (self._current_scale() < self.scale))
        self.scale = self._current_scale()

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
            self.scale = self._current_scale()

    def _current_scale(self) -> float:
        return float(self._amp.state_dict()["loss_scaler0"]["loss_scale"])
