"""``--keep-optimizer-state``: starting with the moments of another run's optimiser."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sockeye_like.config.options import as_typed, flag, plain_values
from sockeye_like.config.training import TrainerSettings
from sockeye_like.core.errors import UserError
from sockeye_like.training.checkpoint.folder import OutputFolder

#: The optimiser knows a parameter by its place among those that train.
_MUST_MATCH = ("optimizer", "fixed_param_names", "fixed_param_strategy", "lhuc")


def inherit_moments(optimizer: Optimizer, folder: Path, options: TrainerSettings) -> None:
    """Those of its best checkpoint where they were kept, and otherwise its last. New rows start at 0."""
    state, ours = OutputFolder(folder).states.load(), plain_values(options)
    if state is None:
        raise UserError(f"--keep-optimizer-state: {folder} has no training state of ours. Leave the flag out.")
    for name in _MUST_MATCH:
        if (theirs := state["arguments"].get(name, [])) != ours[name] and (theirs or ours[name]):
            raise UserError(f"--keep-optimizer-state needs the {flag(name)} of {folder}: {as_typed(theirs or None)}.")
    moments = (state["best"] or {}).get("moments") or state["learner"]["moments"]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if max(moments, default=0) >= len(parameters):
        raise UserError("--keep-optimizer-state needs a model with the same parameters.")
    fitted = {
        index: {key: _fitted(one, parameters[index]) for key, one in own.items()} for index, own in moments.items()
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": fitted})


def _fitted(moment: Any, parameter: Tensor) -> Any:
    if not isinstance(moment, Tensor) or not moment.ndim:
        return moment
    if moment.shape[1:] != parameter.shape[1:]:
        raise UserError("--keep-optimizer-state needs a model with the same parameters.")
    return nn.functional.pad(moment, (0, 0) * (moment.ndim - 1) + (0, len(parameter) - len(moment)))
