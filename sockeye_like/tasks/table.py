"""The table of tasks. A new task is one entry here. Nothing here imports torch."""

import dataclasses
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import DataModule
from sockeye_like.families.options import TaskSettings
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.table import row_of
from sockeye_like.inference.base import Inference
from sockeye_like.inference.options import EngineOptions
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.tasks.options import (
    LmPrepareSettings,
    LmSettings,
    PrepareSettings,
    SpeechPrepareSettings,
    TextPrepareSettings,
    TranslationSettings,
)


@dataclass(frozen=True)
class TaskSpec:
    #: Those of train
    settings: type[TaskSettings]
    #: From those settings to the data, the model, the loss and the checkpoint decoder
    data_module: Callable[[Any], DataModule]
    #: From the settings of `load` and a device
    load: Callable[[EngineOptions, Any], Inference]
    #: The command that uses its models
    command: str
    #: A regular expression for the names of the files that it puts beside the weights and the ``config``
    model_files: str = ""
    prepare_settings: type[PrepareSettings] | None = None
    #: Writes the folder of prepare_data, and returns a summary and warnings
    prepare: Callable[[Any, Path], tuple[list[str], list[str]]] | None = None


def _lazy(name: str) -> Callable[..., Any]:
    """Imports on the first call, so that --help and errors in the flags need not wait for torch."""
    return lambda *arguments: pkgutil.resolve_name(f"sockeye_like.{name}")(*arguments)


_TRANSLATION = TaskSpec(
    settings=TranslationSettings,
    data_module=_lazy("tasks.text.data:TextDataModule"),
    load=_lazy("inference.text.loading:TextInference"),
    command="translate",
    model_files=r"pretrained|subword\.model|vocab\.(src|trg)\.\d+\.json",
    prepare_settings=TextPrepareSettings,
    prepare=_lazy("tasks.text.preparation:prepare_and_report"),
)
TASKS: dict[str, TaskSpec] = {
    "translation": _TRANSLATION,
    "lm": dataclasses.replace(_TRANSLATION, settings=LmSettings, prepare_settings=LmPrepareSettings),
    "speech": TaskSpec(
        settings=SpeechSettings,
        data_module=_lazy("tasks.speech.data:SpeechDataModule"),
        load=_lazy("inference.speech.loading:SpeechInference"),
        command="transcribe",
        model_files=r"pretrained|subword\.model|vocab\.trg\.0\.json|labels\.npz",
        prepare_settings=SpeechPrepareSettings,
        prepare=_lazy("tasks.speech.data:prepare_and_report"),
    ),
}


def train_settings() -> dict[str, type[TaskSettings]]:
    return {name: task.settings for name, task in TASKS.items()}


def prepare_settings() -> dict[str, type[PrepareSettings]]:
    return {name: task.prepare_settings for name, task in TASKS.items() if task.prepare_settings}


def model_files() -> list[str]:
    """Those of all tasks, since a run may overwrite that of another task."""
    return [task.model_files for task in TASKS.values() if task.model_files]


def task_of(source: ModelDir) -> TaskSpec:
    if source.config.get("task") in TASKS:
        return TASKS[source.config["task"]]
    if not source.is_pretrained:
        raise UserError(f"{source.name} holds a model for {source.model_type}, which this release lacks. Upgrade.")
    return TASKS["speech" if row_of(source).modality == "speech" else "translation"]
