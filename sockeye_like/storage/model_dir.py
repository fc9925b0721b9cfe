"""Model folders: what a name stands for, and its config."""

import contextlib
import json
import re
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sockeye_like.compat.model_config import in_our_terms, is_sockeyes
from sockeye_like.core.errors import UserError
from sockeye_like.storage.checksums import CHECKSUMS_NAME, check_model_files, listed_checksums
from sockeye_like.storage.run_settings import arguments_as_text

EXPORT_FORMAT = 1
OWN_FOLDER = "sockeye-like"
RECORD_NAME, SHORTLIST_NAME = f"{OWN_FOLDER}/export.json", f"{OWN_FOLDER}/shortlist"
CTRANSLATE2_WEIGHTS = "model.bin"
#: By ``--format``
PROGRAMS = {"ctranslate2": "CTranslate2", "transformers": "transformers", "native": "sockeye_like"}


@dataclass(frozen=True)
class Export:
    folder: Path
    kind: str
    dtype: str
    #: The settings of `LanguageOptions` that it was exported with
    languages: dict[str, Any]
    has_shortlist: bool

    @property
    def description(self) -> Path:
        """The model that it was made from, ours or transformers'. Only that of a native export has weights."""
        return self.folder if self.kind == "native" else self.folder / OWN_FOLDER

    def to_json(self) -> bytes:
        content = {"format": EXPORT_FORMAT, **{name: value for name, value in vars(self).items() if name != "folder"}}
        return json.dumps(content, indent=1).encode()

    @classmethod
    def find(cls, name: str | Path) -> "Export | None":
        if not (path := Path(name, RECORD_NAME)).is_file():
            return None
        try:
            content = json.loads(path.read_bytes())
            if (number := content.pop("format")) > EXPORT_FORMAT:
                raise UserError(f"{path} has format {number}, but this release reads up to {EXPORT_FORMAT}. Upgrade.")
            if content["kind"] not in PROGRAMS or not isinstance(content["languages"], dict):
                raise ValueError(content)
            return cls(Path(name), **content)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"{path} is damaged. Copy the export again.") from error


#: Format 2 is that of a tuned pretrained model. All others are still written as format 1.
FORMAT = 2
CONFIG_NAME = "config"
#: In such a model: the key of the ``config`` that describes it, and the folder with transformers' files
PRETRAINED = "pretrained"
#: The sizes of the data, as lines of text. Sockeye has other content under this name.
DATA_INFO_NAME = "data.info"
_OWN_WEIGHTS = "Build that model in Python, and call its load_state_dict with torch.load of params.best."


def config_bytes(task: str, content: Mapping[str, Any]) -> bytes:
    header = {"format": FORMAT if PRETRAINED in content else 1, "task": task}
    return yaml.safe_dump({**header, **content}, sort_keys=False, default_flow_style=None).encode()


@contextlib.contextmanager
def reading_config(folder: Path) -> Iterator[tuple[dict[str, Any], Path]]:
    """Its content and its path. The file is blamed for an error in the block only if no checksum vouches for it.

    Every use of a model folder begins here, so this is also where its other small files are checked.
    """
    path = folder / CONFIG_NAME
    if not path.is_file():
        raise UserError(f"{folder} {_what_it_is(folder)}")
    content = _parsed(path)
    if content["format"] > FORMAT:
        raise UserError(f"{path} has format {content['format']}, but this release reads up to {FORMAT}. Upgrade.")
    check_model_files(folder)
    with contextlib.nullcontext() if CONFIG_NAME in listed_checksums(folder) else _unchecked(path):
        yield content, path


def _parsed(path: Path) -> dict[str, Any]:
    text = path.read_bytes()
    try:
        if is_sockeyes(text):
            with _unchecked(path):
                return in_our_terms(path)
        content = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}: {error}). Copy it again.") from error
    if not (isinstance(content, dict) and isinstance(content.get("format"), int)):
        raise UserError(f"{path} is damaged, or is not a model's: it states no format. Copy it again.")
    return content


@contextlib.contextmanager
def _unchecked(path: Path) -> Iterator[None]:
    """Content that was never checked raises what a bug raises, so the message has what a report of either needs."""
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
    """Of a folder without a ``config``."""
    export = Export.find(folder)
    if export and export.kind != "native":
        return f"is an export for {PROGRAMS[export.kind]}, which can only decode. Give the model that it was made from."
    if (folder / CHECKSUMS_NAME).is_file():
        check_model_files(folder)
    # Of all who write an args.yaml, only Trainer has this setting and no task.
    if "execution" in (arguments := arguments_as_text(folder)) and "task" not in arguments:
        return f"was written by Trainer, and holds only the weights of a model of your own. {_OWN_WEIGHTS}"
    if export or (arguments and any(folder.glob("params.*"))):
        return f"is a damaged model folder: its file '{CONFIG_NAME}' is missing. Copy it again."
    if any(folder.glob("params.*")):
        return (
            f"has weights, but its file '{CONFIG_NAME}' is missing. If train wrote them, copy the whole model folder. "
            f"Trainer writes no such file. {_OWN_WEIGHTS}"
        )
    if (folder / CTRANSLATE2_WEIGHTS).is_file():
        return "is a CTranslate2 model of another program or of release 0.1. Export it again, or give its original."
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


#: The ``model_type`` of Whisper and of the wav2vec2 family
SPEECH_TYPES = ("whisper", "wav2vec2", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio", "unispeech")

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def is_transformers_model(name: str) -> bool:
    """A folder that transformers has saved, or a name on the Hugging Face Hub. A local path wins over a name."""
    path = Path(name)
    if not path.exists():
        return bool(_HUB_NAME.fullmatch(name))
    if (path / CONFIG_NAME).exists() or (path / CTRANSLATE2_WEIGHTS).exists():
        return False
    return any((path / file).is_file() for file in ("config.json", "adapter_config.json"))


def is_pretrained(name: str) -> bool:
    """Such a model, or a folder of ours that was tuned from one."""
    if is_transformers_model(name):
        return True
    with reading_config(Path(name)) as (content, _):
        return PRETRAINED in content
