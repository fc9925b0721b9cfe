"""Muon for the hidden matrices and AdamW for all else, as one optimiser."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.runtime.devices import has_bfloat16


def hidden_matrices(model: nn.Module) -> list[nn.Parameter]:
    """The matrices of linear and recurrent layers. Those that sit directly in the model are its output layers."""
    found = {
        parameter: None
        for name, module in model.named_modules()
        if isinstance(module, nn.RNNBase) or (isinstance(module, nn.Linear) and "." in name)
        for parameter in module.parameters()
        if parameter.ndim == 2 and parameter.requires_grad
    }
    return list(found)


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon's steps are scaled to the size of AdamW's, so one rate and one weight decay serve both."""

    def __init__(self, matrices: list[nn.Parameter], adamw: torch.optim.AdamW, momentum: float) -> None:
        muon = torch.optim.Muon if has_bfloat16(matrices[0].device) else Float32Muon
        decay = adamw.defaults["weight_decay"]
        self._parts = [muon(matrices, weight_decay=decay, momentum=momentum, adjust_lr_fn="match_rms_adamw"), adamw]
        super().__init__([part.param_groups[0] for part in self._parts], {})

    def step(self, closure: Any = None) -> Any:
        for part, group in zip(self._parts, self.param_groups, strict=True):
            # Loading a state replaces both.
            part.param_groups, part.state = [group], self.state
            part.step()


class Float32Muon(torch.optim.Muon):
    """torch's Muon orthogonalises in bfloat16, which without hardware for it takes longer than all else in an update.

    This one has the same rule and state, in float32, and takes the matrices of one shape together.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        alike: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for matrix in group["params"]:
            if matrix.grad is not None:
                state = self.state[matrix]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(matrix)
                velocity = state["momentum_buffer"].lerp_(matrix.grad, 1 - group["momentum"])
                alike[matrix.shape].append((matrix, matrix.grad.lerp(velocity, group["momentum"])))
        for shape, pairs in alike.items():
            steps = _orthogonalised(torch.stack([direction for _, direction in pairs]), group)
            for (matrix, _), step in zip(pairs, steps, strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.add_(step, alpha=-group["lr"] * 0.2 * math.sqrt(max(shape)))


def _orthogonalised(matrices: Tensor, group: dict[str, Any]) -> Tensor:
    """The Newton-Schulz iteration, on the smaller of a matrix's two Gram matrices."""
    linear, cubic, quintic = group["ns_coefficients"]
    is_tall = matrices.shape[1] > matrices.shape[2]
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = matrices.mT @ matrices if is_tall else matrices @ matrices.mT
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        matrices = matrices @ factor if is_tall else factor @ matrices
    return matrices
