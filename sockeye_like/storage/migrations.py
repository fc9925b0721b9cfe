"""Bringing stored files up to date as they are opened, so that all other code reads only the newest formats.

Writers write every key. A key that is added gets a line here, with the value that a file without it implies. That is
spelled out, since a setting's default may change. A format's number rises when older code could not read the file.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sockeye_like.core.errors import UserError

if TYPE_CHECKING:
    from torch import nn


CONFIG_FORMAT = 3
PREPARED_FORMAT = 3
EXPORT_FORMAT = 1
BEST_LINK_FORMAT = 1
PROGRESS_FORMAT = 2
TRACKER_FORMAT = 1
#: The two present layouts. A sharded state has references in place of its large tensors, and is otherwise the same.
STATE_FORMAT, SHARDED_STATE_FORMAT = 2, 3

Content = dict[str, Any]

_TEXT_TASKS = ("translation", "lm")
_MODEL_SETTINGS = {"transformer_norm": "layer", "transformer_key_value_heads": [None, None]}
_LANGUAGES: Content = {
    "source_lang": [],
    "target_lang": [],
    "prompt": None,
    "system_prompt": None,
    "chat_template": True,
}
_NATIVE_TEXT_CONFIG = {"vocabulary_selection": None, "length_task": None, "prepending": None}
_TEXT_RECIPE: Content = {
    "clean": False,
    "validation_size": 0,
    "byte_fallback": False,
    "text_augmentation": 0.0,
    "term_augmentation": 0.0,
    "end_of_prepending_tag": None,
    "cleaning": None,
    "cleaning_rules": 1,
    "inherited": None,
    "extended": False,
    "pretrained": None,
    "preference_loss": None,
    "fields": [],
}
_TEXT_INFO = {
    "report": [],
    "warnings": [],
    "dropped": 0,
    "held_out_files": {},
    "has_paragraphs": False,
    "knows_inline_codes": False,
}


def check_format(stored: Mapping[str, Any], newest: int, path: Path) -> None:
    if stored["format"] > newest:
        raise UserError(f"{path} has format {stored['format']}, but this release reads up to {newest}. Upgrade.")


def migrate_config(stored: Content) -> Content:
    """A model's ``config``. That of a custom task is passed on as it is."""
    config: Content = stored | {"format": CONFIG_FORMAT, "modified": stored.get("modified")}
    is_text, is_native = config["task"] in _TEXT_TASKS, "pretrained" not in config
    if is_native and (is_text or config["task"] == "speech"):
        config["model"] = _MODEL_SETTINGS | config["model"]
    if is_text:
        config = {
            "paragraphs": False,
            "terms": False,
            "cleaning_rules": 1,
            **config,
            "languages": _LANGUAGES | config.get("languages", {}),
        }
    if config["task"] == "speech":
        spoken = config.get("source_lang") or []
        config = {"target_lang": None, **config, "source_lang": [spoken] if isinstance(spoken, str) else spoken}
        if is_native:
            config["model"] = {"intermediate_ctc_weight": 0.0} | config["model"]
        else:
            config = {"lenders": {}} | config
    if is_text and not is_native:
        config["pretrained"] = {"seldom_read": "", "by_variant": False} | config["pretrained"]
        if prompt := config["pretrained"].get("prompt"):
            config["pretrained"]["prompt"] = {"fields": [], "system": None, "day": None} | prompt
    return _NATIVE_TEXT_CONFIG | config if is_text and is_native else config


def migrate_prepared(stored: Content) -> Content:
    """The ``data.json`` of prepared data. Its ``digest`` and ``blocks`` are None where it has no such checksums."""
    info: Content = {"digest": None, "blocks": None, **stored} if stored["format"] == 1 else dict(stored)
    if info["task"] in _TEXT_TASKS:
        info = {**_TEXT_INFO, "languages": [[None, None] for _ in info["corpora"]], **info}
        info["recipe"] = _TEXT_RECIPE | info["recipe"]
        info["statistics"] = {"variants": 0, "with_terms": 0, "rejected_tokens": 0} | info["statistics"]
    if info["task"] == "speech":
        info = migrate_speech_info(info)
    return info | {"format": PREPARED_FORMAT}


def migrate_export(stored: Content, path: Path) -> Content:
    """An export's record, without its format number."""
    check_format(stored, EXPORT_FORMAT, path)
    return {key: value for key, value in stored.items() if key != "format"}


def migrate_best_link(stored: Content, path: Path) -> Content:
    check_format(stored, BEST_LINK_FORMAT, path)
    return stored


def migrate_batch_position(stored: Mapping[str, Any]) -> Content:
    """The state of a `BlockBatchLoader`. Without a ``block``, its epoch was planned whole."""
    return {"block": None, **stored}


#: Earlier formats leave these keys out of a recipe where they have these values.
_OPTIONAL_IN_RECIPE = {"channel": None, "samples": False, "channels": None}
_BEFORE_THE_UNITS = " with the units "


def migrate_speech_info(content: Mapping[str, Any]) -> dict[str, Any]:
    """Takes the fields of a prepared speech corpus's ``data.json``."""
    fields = {"manifest" if key == "listing" else key: value for key, value in content.items()}
    return {"groups": [[0, ""]], "target_lang": None} | fields | {"recipe": _whole_recipe(fields["recipe"])}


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


def migrate_progress(record: dict[str, Any]) -> dict[str, Any]:
    """The content of an ``OUTPUT.progress`` file, in the newest format."""
    if record["format"] == 1:
        # It has no checksum of the output.
        record = record | {"format": 2, "done": record["done"] | {"crc32": None}}
    return record


_RENAMED = {"twin_model": "teacher_model", "twin_weight": "teacher_weight", "--twin-model": "--teacher-model"}


def present_name(stored: str) -> str:
    """The present name of a stored setting, or of the flag under which a state identifies an input."""
    return _RENAMED.get(stored, stored)


def migrate_arguments(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The content of an ``args.yaml``, under the present names."""
    arguments = {present_name(name): value for name, value in stored.items()}
    return arguments | {"subword": arguments["subword"] or "none"} if "subword" in arguments else arguments


def migrate_origins(
    stored: Mapping[str, Any] | None, presets: Sequence[str], fixed_names: Collection[str]
) -> Mapping[str, Any]:
    """The content of an ``origins.json``, also for a run that has none.

    Such a run is taken to have begun with the `presets` that now resume it. Any of the settings that must stay the
    same, `fixed_names`, may have come from those. So may its ``update_interval``, which presets once gave.
    """
    if stored is not None:
        return stored
    names = [*fixed_names, "update_interval"] if presets else []
    return {"presets": list(presets), "sources": dict.fromkeys(names, "preset")}


#: All that a resume needs, as plain containers and tensors. Most entries are small and the same on every worker.
#: Three are large, and each worker has only its part of them: "learner" is the trainer state (the weights, and the
#: optimizer state as "moments"), "validated" the weights of the newest checkpoint, and "best" the number of the best
#: checkpoint with its weights or, if the run may roll back, with its whole trainer state.
State = dict[str, Any]


def migrate_state(state: State) -> State:
    """Returns a state with every key of the present format. It shares its tensors with `state`.

    Format 1 always holds the best checkpoint inside the state. The present format allows that, so it needs no change.
    """
    progress, arguments = state["progress"], migrate_arguments(state["arguments"])
    return {
        "rolls_back": False,
        "muon_matrices": None,
        "higher_is_better": _direction_of(state),
        "cut": {"limit": None, "conditions": None},
        **state,
        "arguments": {"batches_per_update": state["workers"] * arguments["update_interval"]} | arguments,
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


def _direction_of(state: State) -> bool | None:
    """The direction of the optimized metric, if the choice of the best checkpoint shows it."""
    key = f"{state['arguments'].get('optimized_metric')}-val"
    scores = {number: row[key] for number, row in enumerate(state["history"]["rows"], 1) if row.get(key) is not None}
    if len(set(scores.values())) < 2 or not state["best"]:
        return None
    return {max(scores.values()): True, min(scores.values()): False}.get(scores.get(state["best"]["checkpoint"]))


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
