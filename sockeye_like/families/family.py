"""`ModelFamily`: all that depends on the kind of a model. `families/table.py` lists the families."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from sockeye_like.config.options import options_of, plain_values
from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import ModifyModel, Start
from sockeye_like.families.modification import apply_function
from sockeye_like.families.options import SequenceSettings
from sockeye_like.nn.lora import load_whole_weights
from sockeye_like.storage.model_dir import CONFIG_NAME, PRETRAINED, PROGRAMS, RECORD_NAME, ModelDir, config_bytes
from sockeye_like.storage.run_settings import EarlierRun
from sockeye_like.storage.weights import Weights
from sockeye_like.tokenizers.options import LanguageOptions


@dataclass(frozen=True)
class LoadOptions:
    """How a stored model is to be used."""

    languages: LanguageOptions = LanguageOptions()
    #: By default the best one
    checkpoint: int | None = None
    dtype: str | None = None
    clamp_to_dtype: bool = False
    modify_model: ModifyModel | None = None


class ModelFamily(abc.ABC):
    """A subclass is a family, and an instance is one stored model of it. Making it reads everything but the weights."""

    def __init__(self, source: ModelDir, options: LoadOptions) -> None:
        source.check_checkpoint(options.checkpoint)
        self.source, self.options = source, options
        self.languages = languages_of(source, options.languages)

    @abc.abstractmethod
    def load(self) -> object:
        """Reads the weights, unless `loads_later`."""

    @property
    def loads_later(self) -> bool:
        """Whether the weights are those of a modified model, which `modify` loads."""
        return bool(self.options.modify_model and self.source.modification)

    def modify(self, model: nn.Module) -> None:
        """Applies the options' ``modify_model`` to what `load` has built."""
        if not (function := self.options.modify_model):
            return
        record = self.source.modification
        apply_function(model, function, record.seed if record else 0)
        if record:
            weights = load_whole_weights(self.source.params_path(self.options.checkpoint))
            shapes = [{(name, each.shape) for name, each in side.items()} for side in (weights, model.state_dict())]
            if names := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
                raise UserError(
                    f"{self.source.name} was trained with modify_model={record.function}, and the function given does "
                    f"not make that model: {len(names)} tensors differ in name or shape, such as {names[0]}."
                )
            model.load_state_dict(weights)

    def export(self, program: str, folder: Path, dtype: str) -> list[str]:
        """Writes the model for CTranslate2 or transformers. Returns what a user of that program must know."""
        raise UserError(f"{self.source.name} cannot be exported for {PROGRAMS[program]}. Use --format native.")


def stored_weights(source: ModelDir, checkpoint: int | None) -> tuple[Weights, Path]:
    """The weights of an unmodified model that was trained here, with any adapters merged, and their file."""
    source.refuse_if_modified()
    return load_whole_weights(path := source.params_path(checkpoint)), path


@dataclass(frozen=True, kw_only=True)
class ModelToTrain:
    """What a family builds for a run. The fields mean what they do in `Job`."""

    files: Mapping[str, bytes]
    start: Start
    output_layers: Sequence[nn.Module]
    summary: Sequence[str] = ()
    warnings: Sequence[str] = ()
    untraceable: str | None = None
    may_skip_parameters: bool = False
    overflows_float16: bool = False


@dataclass(frozen=True)
class Parent:
    """The model of ``--finetune``. A resumed run takes it from its own folder, since the hub may have changed."""

    source: ModelDir
    #: The resumed run's folder, if that run began from a pretrained model
    run: ModelDir | None = None

    @classmethod
    def find(cls, settings: SequenceSettings) -> "Parent | None":
        if not (start := settings.start).parent:
            return None
        earlier = EarlierRun.find(Path(settings.output)) if start.is_resumed else None
        if earlier and earlier.values.get("task") == settings.task:
            run = ModelDir.open_for_training(settings.output)
            if run.is_pretrained:
                is_same = start.substitute or run.origin["name"] == start.finetune
                return cls(run if is_same else ModelDir.open_for_training(start.parent), run)
        return cls(ModelDir.open_for_training(start.parent))

    @property
    def needs_weights(self) -> bool:
        """False where the training state will bring them."""
        return self.source is not self.run

    @property
    def origin(self) -> dict[str, Any]:
        """The published model that the run began from, whatever a resume names."""
        return (self.run or self.source).origin


def pretrained_files(
    task: str, origin: Mapping[str, Any], content: Mapping[str, Any], published: Mapping[str, bytes]
) -> dict[str, bytes]:
    """The ``config`` of a fine-tuned model with its `content`, and its copy of the `published` model's small files."""
    copies = {f"{PRETRAINED}/{name}": data for name, data in published.items()}
    return {CONFIG_NAME: config_bytes(task, {PRETRAINED: dict(origin), **content}), **copies}


def chosen_languages(options: LanguageOptions) -> dict[str, object]:
    values = plain_values(options)
    return {name: values[name] for name in options_of(LanguageOptions) if options.given(name) or options.changed(name)}


def languages_of(source: ModelDir, given: LanguageOptions) -> LanguageOptions:
    """Where none are `given`, an export has those that it was exported with."""
    if not (source.export and source.export.languages):
        return given
    values = source.export.languages | chosen_languages(given)
    return settings_from(LanguageOptions, values, str(source.export.folder / RECORD_NAME))
