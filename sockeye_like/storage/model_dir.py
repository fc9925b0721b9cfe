"""`ModelDir`: what a model's name stands for, be it our folder, Sockeye's, an export or a Hugging Face model."""

import contextlib
import functools
import json
import re
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sockeye_like.compat.model_config import is_sockeyes, read_sockeye_config
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Modification
from sockeye_like.storage import hub
from sockeye_like.storage.checksums import CHECKSUMS_NAME, check_model_files, listed_checksums
from sockeye_like.storage.files import read_file
from sockeye_like.storage.migrations import CONFIG_FORMAT, EXPORT_FORMAT, check_format, migrate_config, migrate_export
from sockeye_like.storage.run_settings import arguments_as_text

#: The subfolder of an export that holds this program's files
RECORD_FOLDER = "sockeye-like"
RECORD_NAME, SHORTLIST_NAME = f"{RECORD_FOLDER}/export.json", f"{RECORD_FOLDER}/shortlist"
CTRANSLATE2_WEIGHTS = "model.bin"
#: The program that each ``export --format`` is for
PROGRAMS = {"ctranslate2": "CTranslate2", "transformers": "transformers", "peft": "peft", "native": "sockeye_like"}
CONFIG_NAME = "config"
#: In a fine-tuned model: the key of the ``config`` that names its origin, and the folder with transformers' files
PRETRAINED = "pretrained"
#: The sizes of the data, as lines of text. Sockeye has other content under this name.
DATA_INFO_NAME = "data.info"

BEST_NAME = "params.best"
AVERAGE_NAME = "params.average"
#: The frozen weights of a run with adapters
BASE_NAME = "params.base"
_TRAINER_WEIGHTS = "Build that model in Python, and call its load_state_dict with torch.load of params.best."
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def params_name(checkpoint: int) -> str:
    return f"params.{checkpoint:05d}"


@dataclass(frozen=True)
class Export:
    """What an export records for this program, in a folder of its own beside the other program's files."""

    folder: Path
    kind: str
    dtype: str
    #: The settings of `LanguageOptions` that it was exported with
    languages: dict[str, Any]
    has_shortlist: bool

    @property
    def model_folder(self) -> Path:
        """Holds the config and the tokenizers of the original model, and in a native export its weights too."""
        return self.folder if self.kind == "native" else self.folder / RECORD_FOLDER

    def to_json(self) -> bytes:
        content = {"format": EXPORT_FORMAT, **{name: value for name, value in vars(self).items() if name != "folder"}}
        return json.dumps(content, indent=1).encode()

    @classmethod
    def find(cls, name: str | Path) -> "Export | None":
        if not (path := Path(name, RECORD_NAME)).is_file():
            return None
        try:
            export = cls(Path(name), **migrate_export(json.loads(read_file(path)), path))
            if export.kind not in PROGRAMS or not isinstance(export.languages, dict):
                raise ValueError(export)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"{path} is damaged. Copy the export again.") from error
        return export


@dataclass(frozen=True)
class ModelDir:
    """A model's files, checked. No other code asks what kind of thing a model's name is."""

    #: The path or hub name, as the user gave it
    name: str
    #: Its ``config`` in the newest format. It is empty for a published model: one not trained here or by Sockeye.
    config: Mapping[str, Any]
    export: Export | None = None
    #: The commit to take from the hub. By default the newest.
    revision: str | None = None

    @classmethod
    def open(cls, name: str | Path) -> "ModelDir":
        """Opens a model for decoding, without asking the hub yet. An export stands for its original."""
        if not (export := Export.find(name)):
            return cls.open_for_training(name)
        check_model_files(export.folder, inside=RECORD_FOLDER)
        return cls(str(name), _read_config(export.model_folder), export)

    @classmethod
    def open_for_training(cls, name: str | Path) -> "ModelDir":
        """An export for CTranslate2 is refused. That of a tuned text model stands for its original, with its prompt.

        Any other export for transformers counts as a published model.
        """
        opened = cls.open(name) if (export := Export.find(name)) and export.kind in ("peft", "transformers") else None
        if opened and opened.config.get("task", "speech") != "speech":
            return opened
        config = _read_config(Path(name), str(name))
        return cls(str(name), config, Export.find(name) if config else None)

    @property
    def is_published(self) -> bool:
        return not self.config

    @property
    def is_pretrained(self) -> bool:
        """Whether it is a published model, or was fine-tuned from one."""
        return self.is_published or PRETRAINED in self.config

    @property
    def is_sockeyes(self) -> bool:
        return not self.is_published and is_sockeyes((self.folder / CONFIG_NAME).read_bytes())

    @property
    def exported_for(self) -> str | None:
        """The other program whose format the weights are in."""
        return self.export.kind if self.export and self.export.kind != "native" else None

    @functools.cached_property
    def folder(self) -> Path:
        """For a model on the hub, this downloads the small files, so that a mistake shows before the long download."""
        if self.export:
            return self.export.model_folder
        return Path(self.name) if Path(self.name).exists() else hub.download_small_files(self.name, self.revision)

    @property
    def published_folder(self) -> Path:
        """Holds the published model's configuration and tokenizer. A fine-tuned model keeps a copy."""
        return (self.adapted or self).folder if self.is_published else self.folder / PRETRAINED

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter may bring a tokenizer, with its own chat template."""
        has_own = self.is_published and (self.folder / "tokenizer_config.json").is_file()
        return self.folder if has_own else self.published_folder

    @functools.cached_property
    def adapted(self) -> "ModelDir | None":
        """The base model, if this is only a peft adapter."""
        folder = self.export.folder if self.export else self.folder
        if not (self.exported_for == "peft" if self.export else self.is_published and hub.is_adapter(folder)):
            return None
        path = folder / hub.ADAPTER_CONFIG
        try:
            stated = json.loads(read_file(path))
            name = stated["base_model_name_or_path"].strip()
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged, or names no base_model_name_or_path.") from error
        is_there = Path(name, "config.json").is_file() if Path(name).exists() else _HUB_NAME.fullmatch(name)
        if not (name and is_there):
            raise UserError(f"{self.name} is an adapter for {name}, which is no model. Correct that name in {path}.")
        return ModelDir(name, {}, revision=stated.get("revision"))

    @property
    def origin(self) -> dict[str, Any]:
        """The ``name`` of the published model that it is or comes from, and its ``revision`` on the hub."""
        if self.is_published:
            return {"name": self.name, "revision": None if Path(self.name).exists() else self.folder.name}
        return {key: self.config[PRETRAINED][key] for key in ("name", "revision")}

    @functools.cached_property
    def model_type(self) -> str:
        """The type in a pretrained model's ``config.json``, or the task of a native model."""
        if not self.is_pretrained:
            return str(self.config["task"])
        if not (path := self.published_folder / "config.json").is_file():
            raise UserError(f"{self.name} has no config.json, so it is not a transformers model.")
        try:
            return str(json.loads(read_file(path)).get("model_type"))
        except (ValueError, AttributeError) as error:
            raise UserError(f"{self.name} is damaged or incomplete: its config.json has an error ({error}).") from error

    @property
    def modification(self) -> Modification | None:
        if not (stored := self.config.get("modified")):
            return None
        with self.using_config():
            return Modification(**stored)

    @property
    def needed_modification(self) -> Modification | None:
        """Its `modification`, if the model is whole only with that function."""
        record = self.modification
        return record if record and record.is_needed else None

    def refuse_if_modified(self) -> None:
        if record := self.needed_modification:
            name = record.function
            raise UserError(
                f"{self.name} was trained with modify_model={name}, and cannot be used without that function. Give it "
                f"from Python: load({self.name!r}, modify_model={name}), or train(..., modify_model={name})."
            )

    def using_config(self) -> contextlib.AbstractContextManager[None]:
        """An error in the block is blamed on the ``config``, unless a checksum vouches for that file."""
        is_checked = self.is_published or CONFIG_NAME in listed_checksums(self.folder)
        return contextlib.nullcontext() if is_checked else _blaming(self.folder / CONFIG_NAME)

    def check_checkpoint(self, checkpoint: int | None) -> None:
        if checkpoint is not None and self.export:
            raise UserError(f"{self.name} is an export, which has no checkpoints.")
        if checkpoint is not None and self.is_published:
            raise UserError(f"{self.name} has no checkpoints, since it was not trained here.")

    def params_path(self, checkpoint: int | None = None) -> Path:
        """The weight file of a model that was trained here. By default that of the best checkpoint."""
        if self.exported_for:
            raise UserError(
                f"{self.name} is an export for {PROGRAMS[self.exported_for]}. Give the model that it was made from."
            )
        return self.folder / (BEST_NAME if checkpoint is None else params_name(checkpoint))

    def foreign_weights(self) -> Path:
        """The folder of weights in another program's format, downloaded if they are the hub's, or else checked."""
        if self.export:
            check_model_files(self.export.folder)
            return self.export.folder
        hub.fetch_weights(self.name, self.folder, self.origin["revision"])
        return self.folder

    def weight_sources(self, checkpoint: int | None) -> list[Path]:
        """Every file that its weights depend on. That is not all of its folder, where logs and outputs come and go."""
        if self.is_published or self.exported_for:
            folder = self.foreign_weights()
            weights = hub.fetch_weights(self.name, folder, None)
            base = [folder / hub.ADAPTER_CONFIG, *self.adapted.weight_sources(None)] if self.adapted else []
            return [*hub.asset_files(folder), *weights, folder / CHECKSUMS_NAME, *base]
        names = BASE_NAME, CONFIG_NAME
        return [self.params_path(checkpoint), *(self.folder / name for name in names), *self.published_folder.glob("*")]


def public_name(name: str) -> str:
    """A name on the hub stays as it is. A local path is cut to its last part."""
    is_local = Path(name).exists() or name.startswith((".", "/")) or name.count("/") > 1
    return Path(name).resolve().name if is_local else name


def config_bytes(task: str, content: Mapping[str, Any]) -> bytes:
    config = {"format": CONFIG_FORMAT, "task": task, "modified": None, **content}
    return yaml.safe_dump(config, sort_keys=False, default_flow_style=None).encode()


def with_modification(config: bytes, modification: Modification) -> bytes:
    content = yaml.safe_load(config)
    return config_bytes(content["task"], content | {"modified": modification._asdict()})


def _read_config(folder: Path, name: str = "") -> dict[str, Any]:
    """The migrated ``config``, which is empty for a published model. A local path wins over a `name` on the hub."""
    path = folder / CONFIG_NAME
    if not folder.exists() and _HUB_NAME.fullmatch(name):
        return {}
    if not path.is_file():
        has_json = any((folder / file).is_file() for file in ("config.json", hub.ADAPTER_CONFIG))
        if has_json and not (folder / CTRANSLATE2_WEIGHTS).exists():
            return {}
        raise UserError(f"{folder} {_what_it_is(folder)}")
    stored = _parsed(path)
    check_format(stored, CONFIG_FORMAT, path)
    check_model_files(folder)
    if not isinstance(stored.get("task"), str):
        raise UserError(f"{path} is damaged: it states no task. Copy it again.")
    with _blaming(path):
        return migrate_config(stored)


def _parsed(path: Path) -> dict[str, Any]:
    text = read_file(path)
    try:
        if is_sockeyes(text):
            with _blaming(path):
                return read_sockeye_config(path)
        content = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}: {error}). Copy it again.") from error
    if not (isinstance(content, dict) and isinstance(content.get("format"), int)):
        raise UserError(f"{path} is damaged, or is not a model's: it states no format. Copy it again.")
    return content


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """A damaged file and a bug raise the same errors, so the message serves a report of either."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"Using {path} failed with {type(error).__name__}: {error} ({Path(frame.filename).name}, line "
            f"{frame.lineno}). The file has no checksum. If it is damaged or was edited, restore it. If it is as it "
            "was written, the fault is this program's."
        ) from error


def _what_it_is(folder: Path) -> str:
    """Explains a folder that has no ``config``."""
    export = Export.find(folder)
    if export and export.kind != "native":
        return f"is an export for {PROGRAMS[export.kind]}, which can only decode. Give the model that it was made from."
    if (folder / CHECKSUMS_NAME).is_file():
        check_model_files(folder)
    # Of all who write an args.yaml, only Trainer has this setting and no task.
    if "execution" in (arguments := arguments_as_text(folder)) and "task" not in arguments:
        return f"was written by Trainer, and holds only the weights of a model of your own. {_TRAINER_WEIGHTS}"
    if export or (arguments and any(folder.glob("params.*"))):
        return f"is a damaged model folder: its file '{CONFIG_NAME}' is missing. Copy it again."
    if any(folder.glob("params.*")):
        return (
            f"has weights, but its file '{CONFIG_NAME}' is missing. If train wrote them, copy the whole model folder. "
            f"Trainer writes no such file. {_TRAINER_WEIGHTS}"
        )
    if (folder / CTRANSLATE2_WEIGHTS).is_file():
        return "is a CTranslate2 model without this program's record. Export it again, or give its original."
    inner = sorted(path.parent.name for path in folder.glob(f"*/{CONFIG_NAME}") if any(path.parent.glob("params.*")))
    kinds = {
        "it does not exist. Check its name.": not folder.exists(),
        "it is a file. Give the folder that holds it.": folder.is_file(),
        "it is prepared data. Give that to train --prepared-data.": (folder / "data.json").is_file(),
        "it is a run's training state. Give the folder above it.": any(folder.glob("state.*.pt")),
        f"its models are one level down, in {', '.join(inner[:3])}.": bool(inner),
    }
    usual = f"it has no file '{CONFIG_NAME}'. Give train's --output."
    return f"is not a model folder: {next((text for text, holds in kinds.items() if holds), usual)}"
