"""Muon for the hidden matrices and AdamW for all else, as one optimizer, and which matrices count as hidden."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.core.protocols import Batch, Task, call_with
from sockeye_like.device import cuda
from sockeye_like.device.devices import has_bfloat16
from sockeye_like.device.torch_compat import copy_each, map_leaves, nodes_behind, step_if

#: Elements that take a step together: on a CPU few enough for the cache, on a GPU little beside the model's memory
_CPU_STACK, _GPU_STACK = 2**17, 2**26


def matrices_outside(model: nn.Module, output_layers: Iterable[nn.Module]) -> list[nn.Parameter]:
    """The trainable matrices of linear, recurrent and attention layers, without embeddings and `output_layers`."""
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    excluded = {parameter for module in (*embeddings, *output_layers) for parameter in module.parameters()}
    layers = [
        module for module in model.modules() if isinstance(module, nn.Linear | nn.RNNBase | nn.MultiheadAttention)
    ]
    parameters = dict.fromkeys(parameter for layer in layers for parameter in layer.parameters())
    return [matrix for matrix in parameters if matrix.ndim == 2 and matrix.requires_grad and matrix not in excluded]


def matrices_before_other_layers(task: Task, example: Batch) -> list[nn.Parameter]:
    """The hidden matrices of a model whose output layers are not known, found by one forward pass.

    A matrix is hidden if its result reaches the input of a further layer. Names and nesting play no part.
    """
    model = task.model
    inputs: list[Any] = []

    def record(_: nn.Module, *arguments: Any) -> None:
        map_leaves(inputs.append, arguments)

    with contextlib.ExitStack() as undo, torch.enable_grad():
        for module in model.modules():
            if any(parameter.ndim >= 2 for parameter in module.parameters(recurse=False)):
                undo.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        # Evaluation mode drops no layers and updates no statistics. The loss may apply the output layer itself.
        task.loss(call_with(model.eval(), task.inputs(example, False)), example)
    nodes = nodes_behind(leaf for leaf in inputs if isinstance(leaf, Tensor))
    reached = {node.variable for node in nodes if hasattr(node, "variable")}
    return [matrix for matrix in matrices_outside(model, ()) if matrix in reached]


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon's steps are scaled to the size of AdamW's, so one learning rate and one weight decay serve both."""

    def __init__(self, matrices: list[nn.Parameter], adamw: torch.optim.AdamW, momentum: float) -> None:
        device = matrices[0].device
        #: Tells `step_if` that this optimizer can skip a step on the device
        self.reads_found_inf = cuda.is_gpu(device)
        decay = adamw.defaults["weight_decay"]
        self._parts = [
            BatchedMuon(matrices, weight_decay=decay, momentum=momentum, adjust_lr_fn="match_rms_adamw"),
            adamw,
        ]
        super().__init__([part.param_groups[0] for part in self._parts], {})

    def step(self, closure: Any = None) -> Any:
        found_inf = getattr(self, "found_inf", None)
        for part, group in zip(self._parts, self.param_groups, strict=True):
            # Loading a state replaces both.
            part.param_groups, part.state = [group], self.state
            if found_inf is None:
                part.step()
            else:
                step_if(part, found_inf == 0)


class BatchedMuon(torch.optim.Muon):
    """torch's rule and state, in a few kernels for each shape where torch launches dozens for each matrix.

    It orthogonalizes in bfloat16 only where there is hardware for it. On a GPU it skips a step by arithmetic, so the
    host need not wait to learn whether the gradient is finite.
    """

    reads_found_inf = True

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        alike: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for matrix in group["params"]:
            if matrix.grad is not None:
                if not self.state[matrix]:
                    self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
                alike[matrix.shape].append(matrix)
        device = group["params"][0].device
        usable = self.found_inf == 0 if hasattr(self, "found_inf") else None
        dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
        for shape, all_matrices in alike.items():
            count = max(1, (_GPU_STACK if cuda.is_gpu(device) else _CPU_STACK) // shape.numel())
            for start in range(0, len(all_matrices), count):
                self._step_together(all_matrices[start : start + count], group, dtype, usable)

    def _step_together(
        self, matrices: list[Tensor], group: dict[str, Any], dtype: torch.dtype, usable: Tensor | None
    ) -> None:
        buffers = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        gradients = torch.stack([matrix.grad for matrix in matrices if matrix.grad is not None])
        velocities, weights = torch.stack(buffers), torch.stack(matrices)
        faster = velocities.lerp(gradients, 1 - group["momentum"])
        steps = _orthogonalized(gradients.lerp_(faster, group["momentum"]).to(dtype), group)
        stepped = weights * (1 - group["lr"] * group["weight_decay"])
        stepped.add_(steps, alpha=-group["lr"] * 0.2 * math.sqrt(max(matrices[0].shape)))
        copy_each(buffers, (faster if usable is None else faster.where(usable, velocities)).unbind())
        copy_each(matrices, (stepped if usable is None else stepped.where(usable, weights)).unbind())


def _orthogonalized(matrices: Tensor, group: dict[str, Any]) -> Tensor:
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
