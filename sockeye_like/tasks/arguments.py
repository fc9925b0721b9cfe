"""From the arguments of train to one task's settings, with what a parent model and a resumed run add to them."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.config.command_line import Flags
from sockeye_like.config.options import Change, Origin, Source, as_typed, flag
from sockeye_like.config.reading import Arguments, Reader
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Metric, ModifyModel
from sockeye_like.device.memory import check_fits
from sockeye_like.families.options import Modifier, SequenceSettings, TaskSettings
from sockeye_like.process.torchrun import is_restart
from sockeye_like.storage.migrations import present_name
from sockeye_like.storage.model_dir import CONFIG_NAME, ModelDir
from sockeye_like.storage.run_settings import ARGUMENTS_NAME, EarlierRun, arguments_as_text
from sockeye_like.tasks.table import task_of, train_settings

_NOT_CHOSEN = (Source.PRESET, Source.PARENT)
_PER_WORKER_SIZES = ("batch_size", "batch_frames", "update_interval")


def read_train_settings(
    arguments: Arguments, metrics: Sequence[Metric | str] = (), modify_model: ModifyModel | None = None
) -> TaskSettings:
    reader = Reader(Flags(train_settings()), present_name)
    reader.take_arguments("train", arguments)
    earlier = _run_to_resume(reader)
    parent, substitute = reader.values["finetune"], None
    if earlier:
        if reader.values["params"] == earlier.values.get("params"):
            reader.may_be_absent.add("params")
        if parent and parent == earlier.values.get("finetune") and not Path(parent, CONFIG_NAME).is_file():
            # The parent has moved, or is a transformers model that may have changed. The run has all it took from it.
            substitute = str(Path(reader.values["output"]))
    source = ModelDir.open_for_training(substitute or parent) if parent else None
    # A published model has no settings to pass on, also where the run's folder stands for it.
    if source and source.config and not (substitute and source.is_pretrained and source.origin["name"] == parent):
        _inherit(reader, source, metrics)
    _keep_batch_within_update(reader)
    if earlier and earlier.values.get("task") == reader.values["task"]:
        _keep_values_of_run(reader, earlier)
    settings = reader.finish(lambda settings: settings.metric_errors(metrics))
    settings = dataclasses.replace(settings, further_metrics=tuple(name for name in metrics if isinstance(name, str)))
    if source and not modify_model:
        source.refuse_if_modified()
    if isinstance(settings, SequenceSettings):
        modifier = _modifier(modify_model, settings, source, bool(earlier)) if modify_model else None
        start = dataclasses.replace(settings.start, is_resumed=bool(earlier), substitute=substitute, modifier=modifier)
        settings = dataclasses.replace(settings, start=start)
    # The model is built on the CPU, whatever it then trains on.
    check_fits(4 * settings.least_parameters, "The weights of this model", "Lower its layers, widths or lengths.")
    return settings


def _modifier(function: ModifyModel, settings: TaskSettings, parent: ModelDir | None, is_resumed: bool) -> Modifier:
    """A function may draw numbers that no weight file holds, so it keeps the seed that it first had."""
    earlier, inherited = None, parent.needed_modification if parent else None
    # A resume writes a damaged config again.
    with contextlib.suppress(UserError):
        earlier = ModelDir.open_for_training(settings.output).modification if is_resumed else None
    first = earlier or inherited
    return Modifier(function, first.seed if first else settings.seed, bool(inherited), earlier)


def _run_to_resume(reader: Reader[TaskSettings]) -> EarlierRun | None:
    output = Path(reader.values["output"])
    if reader.values["overwrite_output"] and not is_restart(output):
        return None
    fixed_names = [name for name, declared in reader.flags.options.items() if declared.change is Change.NEVER]
    return EarlierRun.find(output, reader.presets, fixed_names)


def _inherit(reader: Reader[TaskSettings], parent: ModelDir, metrics: Sequence[Metric | str]) -> None:
    task = task_of(parent)
    with parent.using_config():
        values, binding = task.settings.of_parent(parent.config)
    if metric := arguments_as_text(parent.folder).get("optimized_metric"):
        values = values | {"optimized_metric": str(metric)}
    reader.inherit({"task": parent.config["task"], **values}, ["task", *binding])
    usable = [*reader.give_way().metrics, *(metric.name for metric in metrics if isinstance(metric, Metric))]
    if reader.origin("optimized_metric").source is Source.PARENT and reader.values["optimized_metric"] not in usable:
        reader.leave_out("optimized_metric", "this run cannot use it")


def _keep_batch_within_update(reader: Reader[TaskSettings]) -> None:
    """A typed --update-interval multiplies batches of the default size, or of a preset's update if that is smaller."""
    name = "batch_frames" if reader.values["task"] == "speech" else "batch_size"
    size, origin = reader.values["global_batch_size"], reader.origin("global_batch_size")
    is_overridden = reader.origin("update_interval").layer > origin.layer
    if size and is_overridden and reader.origin(name).source is Source.DEFAULT and size < reader.values[name]:
        reader.take(name, size, origin)


def _keep_values_of_run(reader: Reader[TaskSettings], run: EarlierRun) -> None:
    """Defaults, presets and parent models may change, and yet the command that began a run must resume it.

    So a value that the user did not choose yields to the one that the run has stored.
    """
    # The settings first become what a new run would have, so that only true differences are reported.
    reader.give_way()
    for name, declared in reader.flags.options.items():
        # A setting that is newer than the run has the default there.
        now, stored = as_typed(reader.values[name]), run.values.get(name, declared.default)
        if now != as_typed(stored) and _yields_to_run(name, reader, run):
            origin = reader.origin(name)
            giver = f"the preset {origin.name}" if origin.name else f"the {origin.source.value}"
            reader.take(name, stored, Origin(Source.RUN, origin.layer), ARGUMENTS_NAME)
            # What the run took from its parent model is no change of a default.
            if (origin.source, run.sources.get(name)) != (Source.DEFAULT, Source.PARENT):
                reader.notice(
                    f"{flag(name)} stays {as_typed(stored)}, as in the resumed run, though {giver} has {now}."
                )


def _yields_to_run(name: str, reader: Reader[TaskSettings], run: EarlierRun) -> bool:
    change, source = reader.flags.options[name].change, reader.origin(name).source
    if change not in (Change.NEVER, Change.ON_RESUME):
        return False
    if source is Source.DEFAULT and (name, run.values.get(name)) in (("subword", "none"), ("extend_vocab", False)):
        # What the default would decide now is no reason to refuse a run that has done without.
        return True
    if change is Change.ON_RESUME and source is Source.DEFAULT and reader.origin(name).layer:
        # A typed flag has overridden it.
        return False
    has_size_of_run = reader.origin("global_batch_size").source is Source.RUN
    if name in _PER_WORKER_SIZES and source is Source.DEFAULT and has_size_of_run:
        # The run's updates are not sized by the preset's global size, and so go on as they were.
        return True
    if change is Change.NEVER and source is Source.DEFAULT and run.sources.get(name) is Source.DEFAULT:
        # The default itself has changed since.
        return True
    if run.presets != reader.presets:
        # Naming another preset is a choice of the user's.
        return source is Source.PARENT
    if source is Source.DEFAULT:
        # A preset may have set it then, and no longer does.
        return run.sources.get(name) in _NOT_CHOSEN
    return source in _NOT_CHOSEN
