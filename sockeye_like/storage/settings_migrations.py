"""Brings the settings that an earlier release stored with a run up to date."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

_RENAMED = {"twin_model": "teacher_model", "twin_weight": "teacher_weight", "--twin-model": "--teacher-model"}


def present_name(stored: str) -> str:
    """The present name of a stored setting, or of the flag under which a state identifies an input."""
    return _RENAMED.get(stored, stored)


def migrate_arguments(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The content of an ``args.yaml``, under the present names."""
    return {present_name(name): value for name, value in stored.items()}




def migrate_origins(
    stored: Mapping[str, Any] | None, presets: Sequence[str], fixed_names: Collection[str]
) -> Mapping[str, Any]:
    """The content of an ``origins.json``, also for a run that has none.

    Such a run is taken to have begun with the `presets` that now resume it. Any of the settings that must stay the
    same, `fixed_names`, may have come from those.
    """
    if stored is not None:
        return stored
    return {"presets": list(presets), "sources": dict.fromkeys(fixed_names if presets else (), "preset")}
