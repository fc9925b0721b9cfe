"""Building the optimizer, clipping its gradients, and starting it from another run's state."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sockeye_like.config.options import as_typed, flag
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Batch, Job
from sockeye_like.device import cuda
from sockeye_like.device.torch_compat import fused_step_can_skip
from sockeye_like.storage.migrations import State, muon_matrices_of
from sockeye_like.training.optim import muon
from sockeye_like.training.optim.options import OptimizerOptions

#: What an optimizer keeps for each parameter, by the parameter's index in the optimizer
OptimizerState = dict[int, dict[str, Any]]

#: The optimizer knows a parameter by its index among the trainable ones, and these settings change that index.
_MUST_MATCH = ("optimizer", "fixed_param_names", "fixed_param_strategy", "lhuc")
_OTHER_PARAMETERS = "--keep-optimizer-state needs a model with the same parameters."


def build_optimizer(model: nn.Module, options: OptimizerOptions, muon_matrices: Sequence[str]) -> Optimizer:
    """The schedule sets the learning rate before each step."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if options.optimizer == "sgd":
        if cuda.is_gpu(parameters[0].device):
            return FusedSgd(parameters, momentum=options.momentum, weight_decay=options.weight_decay, fused=True)
        return torch.optim.SGD(parameters, momentum=options.momentum, weight_decay=options.weight_decay)
    arguments: dict[str, Any] = {
        "betas": options.optimizer_betas,
        "eps": options.optimizer_eps,
        "weight_decay": options.weight_decay,
        "fused": True,
    }
    if matrices := [model.get_parameter(name) for name in muon_matrices]:
        taken = set(matrices)
        adamw = torch.optim.AdamW(
            [{"params": [parameter for parameter in parameters if parameter not in taken]}], **arguments
        )
        return muon.MuonWithAdamW(matrices, adamw, options.muon_momentum)
    return (torch.optim.Adam if options.optimizer == "adam" else torch.optim.AdamW)(parameters, **arguments)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Its parameters, in the order of the indices in its state."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def clip_by(norm: Tensor, parameters: Sequence[Tensor], options: OptimizerOptions) -> None:
    """Clips the gradients as `options` say. `norm` is that of the whole gradient."""
    threshold = options.gradient_clipping_threshold
    if threshold > 0 and options.gradient_clipping_type == "norm":
        nn.utils.clip_grads_with_norm_(parameters, threshold, norm)
    if threshold > 0 and options.gradient_clipping_type == "abs":
        nn.utils.clip_grad_value_(parameters, threshold)


class FusedSgd(torch.optim.SGD):
    """SGD that can skip a step on the device. After a skipped first step, torch's keeps uninitialized momentum."""

    @property
    def reads_found_inf(self) -> bool:
        return fused_step_can_skip(torch.optim.SGD)

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if group["momentum"] and parameter.grad is not None and not self.state[parameter]:
                    self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return super().step(closure)


def move_state_to_parameters(optimizer: Optimizer) -> None:
    """Some optimizers, such as Adagrad, make their state when they are built, which is before the model is moved."""
    if any(cuda.is_gpu(parameter.device) for parameter in optimizer.state if isinstance(parameter, Tensor)):
        # Loading puts each value where its optimizer wants it: a step count may belong on the CPU.
        optimizer.load_state_dict(optimizer.state_dict())


def choose_muon_matrices(job: Job, example: Batch, resumed: State | None) -> list[str]:
    """The names of the parameters that Muon updates. A run keeps its choice, as its optimizer state goes by index."""
    model = job.task.model
    if resumed:
        return muon_matrices_of(resumed, model)
    if job.output_layers is not None:
        matrices = muon.matrices_outside(model, job.output_layers)
    else:
        matrices = muon.matrices_before_other_layers(job.task, example)
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[matrix] for matrix in matrices]


def check_muon_matrices(model: nn.Module, names: list[str], parent: State) -> None:
    """With other matrices than the parent's, its optimizer state would go to the wrong parameters."""
    if muon_matrices_of(parent, model) != names:
        raise UserError(_OTHER_PARAMETERS)


def warm_start_state(
    optimizer: Optimizer, parent: State | None, folder: Path, arguments: Mapping[str, Any]
) -> OptimizerState:
    """The optimizer state of the run in `folder`, fitted to `optimizer`. Rows for new tokens start at 0.

    The caller puts the best checkpoint's in `parent`, if the run has kept it. `arguments` are our settings.
    """
    if parent is None:
        raise UserError(f"--keep-optimizer-state: {folder} has no training state of ours. Leave the flag out.")
    for name in _MUST_MATCH:
        if (theirs := parent["arguments"].get(name, [])) != arguments[name] and (theirs or arguments[name]):
            raise UserError(f"--keep-optimizer-state needs the {flag(name)} of {folder}: {as_typed(theirs or None)}.")
    state = parent["learner"].get("moments", {})
    parameters = parameters_of(optimizer)
    if max(state, default=0) >= len(parameters):
        raise UserError(_OTHER_PARAMETERS)
    return {
        index: {key: _padded(value, parameters[index]) for key, value in values.items()}
        for index, values in state.items()
    }


def _padded(value: Any, parameter: Tensor) -> Any:
    if not isinstance(value, Tensor) or not value.ndim:
        return value
    if value.shape[1:] != parameter.shape[1:]:
        raise UserError(_OTHER_PARAMETERS)
    return nn.functional.pad(value, (0, 0) * (value.ndim - 1) + (0, len(parameter) - len(value)))
