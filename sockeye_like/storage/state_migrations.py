"""The formats of a training state. No other module knows what an older state lacks, or names differently."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

#: All that a resume needs, as plain containers and tensors. Most entries are small and the same on every worker.
#: Three are large, and each worker has only its part of them: "learner" is the trainer state (the weights, and the
#: optimizer state as "moments"), "validated" the weights of the newest checkpoint, and "best" the number of the best
#: checkpoint with its weights or, if the run may roll back, with its whole trainer state.
State = dict[str, Any]

#: The two present layouts. A sharded state has references in place of its large tensors, and is otherwise the same.
STATE_FORMAT, SHARDED_STATE_FORMAT = 2, 3



def migrate_state(state: State) -> State:
    """Returns a state with every key of the present format. It shares its tensors with `state`.

    Format 1 always holds the best checkpoint inside the state. The present format allows that, so it needs no change.
    """
    progress = state["progress"]
    return {
        "rolls_back": False,
        "muon_matrices": None,
        **state,
        "arguments": migrate_arguments(state["arguments"]),
        "inputs": migrate_speech_inputs(migrate_arguments(state["inputs"])),
        "progress": progress | {"since_checkpoint": {"parts": {}} | progress["since_checkpoint"]},
        "schedule": _migrate_schedule(state["schedule"]),
    }


def muon_matrices_of(state: State, model: nn.Module) -> list[str]:
    """The names of the parameters that a run with Muon has given to Muon.

    A state that does not record them followed a rule on the types of the layers, which only the model can tell.
    """
    from torch import nn

    if state["muon_matrices"] is not None:
        return list(state["muon_matrices"])
    names = {parameter: name for name, parameter in model.named_parameters()}
    matrices = (
        names[parameter]
        for path, layer in model.named_modules()
        if isinstance(layer, nn.RNNBase) or (isinstance(layer, nn.Linear) and "." in path)
        for parameter in layer.parameters()
        if parameter.ndim == 2 and parameter.requires_grad
    )
    return list(dict.fromkeys(matrices))


def weight_files_of(state: State) -> list[str]:
    """The names of the weight files that count as a run's if it has no weight record."""
    checkpoints = len(state["history"]["rows"]) + bool(state["history"]["provisional"])
    names = [f"params.{number:05d}" for number in range(checkpoints + 1)]
    return [*names, "params.average"] if state["arguments"]["average_best"] else names




def _migrate_schedule(schedule: dict[str, Any]) -> dict[str, Any]:
    """A custom schedule may lack the settings as the user gave them. A scheduler has changed all but `initial_lr`."""
    if "groups" not in schedule or "given" in schedule:
        return schedule
    owners = {f"group {index}": group for index, group in enumerate(schedule["groups"])}
    owners["the scheduler"] = schedule["scheduler"] or {}
    given = {
        f"{name} of {owner}": repr(value)
        for owner, settings in owners.items()
        for name, value in settings.items()
        if schedule["scheduler"] is None or name.startswith("initial_lr")
    }
    return schedule | {"given": given}
