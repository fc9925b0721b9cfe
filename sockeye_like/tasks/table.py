"""The table of tasks. A new task is one entry here."""

from pathlib import Path

from sockeye_like.core.errors import UserError
from sockeye_like.families.options import TaskSettings
from sockeye_like.storage.hub import ModelFiles, require_extra_for
from sockeye_like.storage.model_dir import Export, is_transformers_model, reading_config
from sockeye_like.tasks import lm, speech
from sockeye_like.tasks import text as translation
from sockeye_like.tasks.options import PrepareSettings
from sockeye_like.tasks.spec import TaskSpec

TASKS: dict[str, TaskSpec] = {
    "translation": translation.TASK,
    "lm": lm.TASK,
    "speech": speech.TASK,
}


def train_settings() -> dict[str, type[TaskSettings]]:
    return {name: task.settings for name, task in TASKS.items()}


def prepare_settings() -> dict[str, type[PrepareSettings]]:
    return {name: task.preparation.settings for name, task in TASKS.items() if task.preparation}


def model_files() -> list[str]:
    """Of all tasks, since a run may overwrite that of another task."""
    return [task.model_files for task in TASKS.values() if task.model_files]


def task_of_any(name: str) -> TaskSpec:
    """The task of a model folder, of an export, or of a Hugging Face name or folder."""
    if export := Export.find(name):
        name = str(export.description)
    if not is_transformers_model(name):
        return task_of(Path(name))
    require_extra_for(name)
    kind = ModelFiles.find(name).model_type
    return next((task for task in TASKS.values() if kind in task.pretrained_types), TASKS["translation"])


def task_of(folder: Path, command: str | None = None) -> TaskSpec:
    """The task of the model in `folder`, which must be one that `command` can use."""
    with reading_config(folder) as (content, _):
        name = content["task"]
        if name not in TASKS:
            raise UserError(f"{folder} holds a model for {name}, which this release lacks. Upgrade.")
    if command not in (None, TASKS[name].command):
        raise UserError(f"{folder} holds a {name} model. Use it with {TASKS[name].command}.")
    return TASKS[name]
