"""Filling the folder of an export."""

import dataclasses
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
import yaml

from sockeye_like.cli.lexicon_actions import export_lexicon
from sockeye_like.cli.model_card import CARD_NAME, model_card, public_name
from sockeye_like.cli.options import ExportSettings
from sockeye_like.compat.model_config import is_sockeyes, with_number_type
from sockeye_like.core.errors import UserError
from sockeye_like.inference.options import EngineOptions
from sockeye_like.inference.text.loading import chosen_languages
from sockeye_like.nn.lora import load_whole_weights
from sockeye_like.nn.number_types import stored_as
from sockeye_like.storage.checksums import CHECKSUMS_NAME, checksums_of_folder
from sockeye_like.storage.hub import ModelFiles
from sockeye_like.storage.model_dir import (
    CONFIG_NAME,
    PRETRAINED,
    RECORD_NAME,
    SHORTLIST_NAME,
    Export,
    is_transformers_model,
)
from sockeye_like.storage.tensor_files import save_tensors
from sockeye_like.storage.weights import BEST_NAME, params_name
from sockeye_like.tasks.spec import TaskSpec
from sockeye_like.tasks.table import task_of_any


def write_export(settings: ExportSettings, folder: Path) -> list[str]:
    """Returns what a user of the other program must know."""
    if (earlier := Export.find(settings.model)) and earlier.kind != "native":
        raise UserError(f"{settings.model} is an export for another program. Give the model that it was made from.")
    task, is_native = task_of_any(settings.model), settings.format == "native"
    if earlier and earlier.has_shortlist and settings.format != "transformers" and not settings.restrict_lexicon:
        settings = dataclasses.replace(settings, restrict_lexicon=str(earlier.folder / SHORTLIST_NAME))
    languages = (earlier.languages if earlier else {}) | chosen_languages(settings.languages)
    export = Export(folder, settings.format, settings.dtype, languages, bool(settings.restrict_lexicon))
    if is_native and is_transformers_model(settings.model):
        raise UserError(f"{settings.model} was not trained here. Use it as it is, or choose another --format.")
    _write_all(folder, {RECORD_NAME: export.to_json()})
    _write_all(export.description, _described(settings, task))
    usage: list[str] = []
    if not is_native or settings.restrict_lexicon:
        if not task.exportable:
            raise UserError(f"{settings.model} is of a kind that only --format native can export.")
        loaded = task.exportable(settings.model, settings.languages, settings.checkpoint)
        if settings.restrict_lexicon:
            export_lexicon(settings, loaded, folder)
        if settings.format == "transformers":
            loaded.write_transformers(folder, settings.dtype)
        elif settings.format == "ctranslate2":
            loaded.write_ctranslate2(folder, settings.dtype, for_export=True)
        usage = [] if is_native else loaded.usage()
    # safetensors writes files that only their owner can read.
    for path in filter(Path.is_file, folder.rglob("*")):
        shutil.copymode(folder / RECORD_NAME, path)
    _write_all(folder, {CHECKSUMS_NAME: checksums_of_folder(folder)})
    if is_native:
        path = Path(settings.model, BEST_NAME if settings.checkpoint is None else params_name(settings.checkpoint))
        save_tensors(stored_as(load_whole_weights(path), settings.dtype), folder / BEST_NAME)
    if is_native and languages:
        # It was only copied, so nothing has shown yet that it has these languages.
        task.load(EngineOptions(models=(str(folder),)), torch.device("cpu"))
    _write_all(folder, {CARD_NAME: model_card(settings, task, usage).encode()})
    return usage


def _described(settings: ExportSettings, task: TaskSpec) -> dict[str, bytes]:
    """All that decoding needs of the model but its weights."""
    if is_transformers_model(settings.model):
        return {path.name: path.read_bytes() for path in ModelFiles.find(settings.model).describing_files()}
    folder, wanted = Path(settings.model), re.compile(f"{CONFIG_NAME}|version|{task.model_files}")
    entries = [entry for entry in folder.iterdir() if wanted.fullmatch(entry.name)]
    paths = [path for entry in entries for path in (entry, *entry.rglob("*")) if path.is_file()]
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    if settings.format == "native" and is_sockeyes(files[CONFIG_NAME]):
        files[CONFIG_NAME] = with_number_type(files[CONFIG_NAME], settings.dtype)
    elif not is_sockeyes(files[CONFIG_NAME]) and PRETRAINED in (config := yaml.safe_load(files[CONFIG_NAME])):
        config[PRETRAINED]["name"] = public_name(config[PRETRAINED]["name"])
        files[CONFIG_NAME] = yaml.safe_dump(config, sort_keys=False, default_flow_style=None).encode()
    return files


def _write_all(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
