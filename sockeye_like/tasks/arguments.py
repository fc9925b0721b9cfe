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
from sockeye_like.storage.model_dir import CONFIG_NAME, ModelDir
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
    source = ModelDir.open_for_training(substitute or parent) if parent else None
    # A published model has no settings to pass on, also where the run's folder stands for it.
    if source and source.config and not (substitute and source.is_pretrained and source.origin["name"] == parent):
        _inherit(reader, source)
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


def _inherit(reader: Reader[TaskSettings], parent: ModelDir) -> None:
    task = task_of(parent)
    with parent.using_config():
        values, binding = task.settings.of_parent(parent.config)
    if metric := arguments_as_text(parent.folder).get("optimized_metric"):
        values = values | {"optimized_metric": str(metric)}
    reader.inherit({"task": parent.config["task"], **values}, ["task", *binding])
