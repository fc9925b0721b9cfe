"""The table of tasks. A new task is one entry here."""

from pathlib import Path

from sockeye_like.config.model_file import reading_config
from sockeye_like.core.errors import UserError
from sockeye_like.tasks import lm, speech, translation
from sockeye_like.tasks.spec import PrepareSettings, TaskSettings, TaskSpec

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


def task_of(folder: Path, command: str | None = None) -> TaskSpec:
    """The task of the model in `folder`, which must be one that `command` can use."""
    with reading_config(folder) as (content, _):
        name = content["task"]
        if name not in TASKS:
            raise UserError(f"{folder} holds a model for {name}, which this release lacks. Upgrade.")
    if command not in (None, TASKS[name].command):
        raise UserError(f"{folder} holds a {name} model. Use it with {TASKS[name].command}.")
    return TASKS[name]
