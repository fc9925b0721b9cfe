"""What the folders of prepared data have in common, whatever the task."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sockeye_like.config.options import Options, Source, as_typed, flag
from sockeye_like.core.errors import UserError
from sockeye_like.data.text.splitters import SUBWORD_MODEL_NAME
from sockeye_like.runtime import locks
from sockeye_like.runtime.files import sync_folder, write_file

logger = logging.getLogger(__name__)

FORMAT = 1
MANIFEST_NAME = "data.json"
START_TYPE, LENGTH_TYPE = "<i8", "<i4"

_ARRAYS = ("features", "lines", "numbers", "ids", "lengths", "starts")
#: Every file that preparing may write, in the order of deleting: the manifest first, the mark of such a folder last.
_FILE_NAMES = (
    MANIFEST_NAME,
    SUBWORD_MODEL_NAME,
    "vocab.src.[0-9]*.json",
    "vocab.trg.[0-9]*.json",
    *(f"{side}.{array}" for side in ("target", "source") for array in _ARRAYS),
)


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def unchanging(folder: Path) -> contextlib.AbstractContextManager[None]:
    return locks.reading(folder, f"{folder} is still being prepared. Wait for prepare_data to end.")


def check_destination(folder: Path, inputs: Iterable[str]) -> None:
    """Preparing replaces an earlier prepared corpus, whole or not, and nothing else."""
    present = _own_files(folder)
    for path in inputs:
        if any(file.samefile(path) for file in present):
            raise UserError(f"{path} would be overwritten. Choose another --output.")
    if _is_sockeyes(folder):
        raise UserError(f"{folder} holds data that Sockeye prepared. Choose another --output.")
    if present and not (folder / _FILE_NAMES[-1]).exists():
        raise UserError(f"{folder} is no prepared corpus, and {present[0]} would be lost. Choose another --output.")


def clear(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in _own_files(folder):
        path.unlink()
    sync_folder(folder)


def write_description(folder: Path, task: str, content: Mapping[str, Any]) -> None:
    write_file(folder / MANIFEST_NAME, json.dumps({"format": FORMAT, "task": task, **content}, indent=1).encode())


def read_description(folder: Path, task: str) -> dict[str, Any]:
    if not folder.is_dir():
        raise UserError(f"--prepared-data: there is no folder {folder}.")
    if _is_sockeyes(folder):
        raise UserError(
            f"{folder} was prepared by Sockeye, whose format is another. Prepare the text again, with the flags that "
            "you used there:\n  python -m sockeye_like.prepare_data --source SOURCE --target TARGET --shared-vocab "
            "--output NEW_FOLDER"
        )
    if not (folder / MANIFEST_NAME).exists():
        raise unusable(folder, f"it has no {MANIFEST_NAME}, so it is no prepared corpus or was left unfinished")
    try:
        content: dict[str, Any] = json.loads((folder / MANIFEST_NAME).read_bytes())
        if (version := content.pop("format")) > FORMAT:
            raise UserError(f"{folder} has format {version}, but this release reads up to {FORMAT}. Upgrade.")
        if (prepared_for := content.pop("task")) != task:
            raise UserError(f"{folder} was prepared for --task {prepared_for}, but the task is {task}.")
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise unusable(folder, f"{MANIFEST_NAME} is damaged") from error
    return content


def check_files(folder: Path, digests: Mapping[str, str]) -> None:
    for name, digest in digests.items():
        if not (folder / name).exists() or digest_of((folder / name).read_bytes()) != digest:
            raise unusable(folder, f"{name} is missing or has changed")


def mapped(path: Path, dtype: str, shape: tuple[int, ...], in_memory: bool = False) -> NDArray[Any]:
    if not path.exists() or path.stat().st_size != np.dtype(dtype).itemsize * np.prod(shape):
        raise unusable(path.parent, f"{path.name} is missing or has the wrong size")
    # An empty file cannot be mapped.
    if in_memory or not all(shape):
        return np.fromfile(path, dtype).reshape(shape)
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))


def unusable(folder: Path, reason: str) -> UserError:
    return UserError(
        f"Cannot train on {folder}: {reason}. Prepare it again:\n"
        f"  python -m sockeye_like.prepare_data DATA_FLAGS --output {folder}"
    )


def contradictions(stored: Mapping[str, Any], wanted: Mapping[str, Any], options: Options) -> list[str]:
    """Flags that only preparing can obey may be repeated for train, but not contradicted. A preset's give way."""
    found = []
    for name, value in wanted.items():
        there, here, origin = as_typed(stored[name]), as_typed(value), options.origin(name)
        is_inherited = origin.source is Source.PARENT and options.changed(name)
        if value != stored[name] and (origin.is_given or is_inherited):
            found.append(f"{flag(name)} was {there} there, but is {here} here")
        elif value != stored[name] and origin.source is Source.PRESET:
            logger.info("%s is %s as in the prepared data, not the preset's %s.", flag(name), there, here)
    return found


def refuse_contradictions(folder: str, problems: Sequence[str]) -> None:
    if problems:
        raise UserError(
            f"The flags do not fit how {folder} was prepared: {'; '.join(problems)}. "
            "Change the flags, or prepare the data again."
        )


def _own_files(folder: Path) -> list[Path]:
    return [path for name in _FILE_NAMES for path in folder.glob(name)]


def _is_sockeyes(folder: Path) -> bool:
    return (folder / "data.version").exists() or (folder / "shard.00000").exists()
