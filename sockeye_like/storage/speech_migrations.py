"""Bringing what was stored about prepared speech up to the newest format. Newer content passes unchanged."""

import ast
from collections.abc import Mapping
from typing import Any

#: Earlier formats leave these keys out of a recipe where they have these values.
_OPTIONAL_IN_RECIPE = {"channel": None, "samples": False, "channels": None}
_BEFORE_THE_UNITS = " with the units "


def migrate_speech_info(content: Mapping[str, Any]) -> dict[str, Any]:
    """Takes the fields of a prepared speech corpus's ``data.json``."""
    fields = {"manifest" if key == "listing" else key: value for key, value in content.items()}
    return fields | {"recipe": _whole_recipe(fields["recipe"])}


def migrate_speech_inputs(inputs: Mapping[str, str]) -> dict[str, str]:
    """Takes the ``inputs`` of a training state, which spell out the recipe of prepared speech."""
    recipe, separator, units = inputs.get("prepared as", "").partition(_BEFORE_THE_UNITS)
    if not separator:
        return dict(inputs)
    return {**inputs, "prepared as": f"{_whole_recipe(ast.literal_eval(recipe))}{separator}{units}"}


def _whole_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The order of the keys matters, since a resume compares the recipe as text."""
    required = {key: value for key, value in recipe.items() if key not in _OPTIONAL_IN_RECIPE}
    return required | {key: recipe.get(key, default) for key, default in _OPTIONAL_IN_RECIPE.items()}
