"""From the arguments of train to one task's settings, with what a parent model and a resumed run add to them."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from sockeye_like.config.command_line import Flags
from sockeye_like.config.reading import Arguments, Reader
from sockeye_like.core.protocols import Metric
from sockeye_like.device.memory import check_fits
from sockeye_like.families.options import SequenceSettings, TaskSettings
from sockeye_like.process.torchrun import is_restart
from sockeye_like.storage.model_dir import CONFIG_NAME, PRETRAINED, is_transformers_model, reading_config
from sockeye_like.storage.run_settings import EarlierRun, arguments_as_text
from sockeye_like.tasks.table import task_of, train_settings


def read_train_settings(arguments: Arguments, metrics: Sequence[Metric] = ()) -> TaskSettings:
    def metric_errors(settings: TaskSettings) -> Iterator[str]:
        return settings.metric_errors(metrics)

    reader = Reader(Flags(train_settings()))
    reader.take_arguments("train", arguments)
    output = Path(reader.values["output"])
    earlier = None if reader.values["overwrite_output"] and not is_restart(output) else EarlierRun.find(output)
    parent, substitute = reader.values["finetune"], None
    if earlier:
        earlier.read_defaults_as_it_did(reader)
        if reader.values["params"] == earlier.values.get("params"):
            reader.may_be_absent.add("params")
        if parent and parent == earlier.values.get("finetune") and not Path(parent, CONFIG_NAME).is_file():
            # It has moved, or is a transformers model that may have changed. The run has all that it took from it.
            substitute = str(output)
    if substitute:
        if _published_name(output) != parent:
            _inherit(reader, output)
    elif parent and not is_transformers_model(parent):
        _inherit(reader, Path(parent))
    if earlier:
        # The settings first become what a new run would have, so that only true differences are reported.
        reader.settle(metric_errors)
        earlier.keep_own_values(reader)
    settings = reader.finish(metric_errors)
    if earlier and isinstance(settings, SequenceSettings):
        start = dataclasses.replace(settings.start, is_resumed=True, substitute=substitute)
        settings = dataclasses.replace(settings, start=start)
    # The model is built on the CPU, whatever it then trains on.
    check_fits(4 * settings.least_parameters, "The weights of this model", "Lower its layers, widths or lengths.")
    return settings


def _published_name(folder: Path) -> str | None:
    """Of the transformers model that the one in `folder` goes back to."""
    with reading_config(folder) as (content, _):
        return str(content[PRETRAINED]["name"]) if PRETRAINED in content else None


def _inherit(reader: Reader[TaskSettings], folder: Path) -> None:
    task = task_of(folder)
    with reading_config(folder) as (content, _):
        values, binding = task.settings.of_parent(content)
    if metric := arguments_as_text(folder).get("optimized_metric"):
        values = values | {"optimized_metric": str(metric)}
    reader.inherit({"task": content["task"], **values}, ["task", *binding])
