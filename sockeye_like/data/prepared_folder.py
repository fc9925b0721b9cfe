"""What the folders of prepared data have in common, whatever the task."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sockeye_like.config.options import Options, Source, as_typed, flag
from sockeye_like.core.errors import UserError
from sockeye_like.data.corpus import BLOCK_BYTES, CheckedArray
from sockeye_like.storage import locks
from sockeye_like.storage.checksums import crc32_of_blocks, digest_of
from sockeye_like.storage.files import check_owned, read_file, sync_folder, write_file
from sockeye_like.storage.migrations import PREPARED_FORMAT, check_format, migrate_prepared
from sockeye_like.storage.outputs import check_log
from sockeye_like.storage.run_settings import STATE_FOLDER_NAME
from sockeye_like.tokenizers.splitters import SUBWORD_MODEL_NAME

logger = logging.getLogger(__name__)

INFO_NAME = "data.json"
BLOCKS_NAME = "blocks.crc32"
DROPPED_NAME = "dropped.jsonl"
START_TYPE, LENGTH_TYPE = "<i8", "<i4"

_CRC_TYPE = "<u4"
_MADE_AGAIN = "It is the run's own copy of the data, and is made again when the run starts."
_ARRAYS = ("features", "lines", "groups", "numbers", "ids", "lengths", "starts")
_ARRAY_NAMES = [f"{side}.{array}" for side in ("rejected", "target", "source") for array in _ARRAYS]
#: The files that only some prepared corpora have. ``data.json`` records their digests.
_LISTED_FILE = re.compile(
    rf"{re.escape(SUBWORD_MODEL_NAME)}|vocab\.(src|trg)\.\d+\.json|held_out\.(source|target|field)(\.[1-9]\d?)?"
)
#: These are deleted in this order. The last marks the folder as a prepared corpus, whole or not.
_OTHER_FILES = (BLOCKS_NAME, DROPPED_NAME, *_ARRAY_NAMES)


def unchanging(folder: Path) -> contextlib.AbstractContextManager[None]:
    return locks.reading(folder, f"{folder} is still being prepared. Wait for prepare_data to end.")


def check_destination(folder: Path, inputs: Iterable[str]) -> None:
    """Preparing replaces an earlier prepared corpus, whole or not, and nothing else."""
    present, inputs = _prepared_files(folder), list(inputs)
    check_log(folder / "log", inputs)
    for path in inputs:
        if any(file.exists() and file.samefile(path) for file in present):
            raise UserError(f"{path} would be overwritten. Choose another --output.")
    if _is_sockeyes(folder):
        raise UserError(f"{folder} holds data that Sockeye prepared. Choose another --output.")
    if present and not (folder / _OTHER_FILES[-1]).exists():
        raise UserError(f"{folder} is no prepared corpus, and {present[0]} would be lost. Choose another --output.")
    if changed := next(_changed_by_user(folder, present), None):
        raise UserError(f"{changed} was added or edited since preparing, and would be lost. Move it away.")


def clear(folder: Path) -> None:
    check_owned(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for path in _prepared_files(folder):
        path.unlink()
    sync_folder(folder)


def write_info(folder: Path, task: str, content: Mapping[str, Any]) -> None:
    """Writes ``data.json``, with a digest of itself, and the checksums of the arrays, which must be whole by now."""
    names = [name for name in _ARRAY_NAMES if (folder / name).exists()]
    crcs = {name: np.fromiter(crc32_of_blocks(folder / name, BLOCK_BYTES), _CRC_TYPE) for name in names}
    table = b"".join(array.tobytes() for array in crcs.values())
    write_file(folder / BLOCKS_NAME, table)
    blocks = {"counts": {name: len(array) for name, array in crcs.items()}, "digest": digest_of(table)}
    info = {"format": PREPARED_FORMAT, "task": task, **content, "blocks": blocks}
    write_file(folder / INFO_NAME, json.dumps({**info, "digest": _digest_of_info(info)}, indent=1).encode())


def read_info(folder: Path, task: str) -> dict[str, Any]:
    """The task's own content of ``data.json``, in the newest format."""
    info = _read_info(folder)
    if info["task"] != task:
        raise UserError(f"{folder} was prepared for --task {info['task']}, but the task is {task}.")
    return {key: value for key, value in info.items() if key not in ("format", "task", "blocks", "digest")}


def check_files(folder: Path, digests: Mapping[str, str]) -> None:
    for name, digest in digests.items():
        if not (folder / name).exists() or digest_of((folder / name).read_bytes()) != digest:
            raise unusable(folder, f"{name} is missing or has changed")


class Arrays:
    """Opens the arrays of one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._checksums: dict[str, NDArray[np.uint32]] = {}
        if blocks := _read_info(folder)["blocks"]:
            check_files(folder, {BLOCKS_NAME: blocks["digest"]})
            names = [name for name in _ARRAY_NAMES if name in blocks["counts"]]
            table = np.fromfile(folder / BLOCKS_NAME, _CRC_TYPE)
            ends = np.cumsum([blocks["counts"][name] for name in names])
            self._checksums = dict(zip(names, np.split(table, ends[:-1]), strict=True))

    def whole(self, name: str, dtype: str, shape: tuple[int, ...], in_memory: bool = False) -> NDArray[Any]:
        """An array that is checked at once, since it is read at the start anyway."""
        return self.by_blocks(name, dtype, shape, in_memory)[:]

    def by_blocks(self, name: str, dtype: str, shape: tuple[int, ...], in_memory: bool = False) -> CheckedArray:
        path = self._folder / name
        if not path.exists() or path.stat().st_size != np.dtype(dtype).itemsize * np.prod(shape):
            raise unusable(self._folder, f"{name} is missing or has the wrong size")
        # An empty file cannot be mapped.
        if in_memory or not all(shape):
            values = np.fromfile(path, dtype).reshape(shape)
        else:
            values = np.asarray(np.memmap(path, dtype, "r", shape=shape))

        def damage(offset: int) -> UserError:
            return unusable(self._folder, f"{name} is damaged in the block at byte {offset:,}")

        array = CheckedArray(values, self._checksums.get(name), damage)
        if in_memory:
            array.check()
        return array


def unusable(folder: Path, reason: str) -> UserError:
    remedy = f"Prepare it again:\n  python -m sockeye_like.prepare_data DATA_FLAGS --output {folder}"
    is_scratch = STATE_FOLDER_NAME in folder.parts[-3:-1]
    return UserError(f"Cannot train on {folder}: {reason}. {_MADE_AGAIN if is_scratch else remedy}")


@contextlib.contextmanager
def unless_unusable(folder: Path) -> Iterator[None]:
    """Turns an error in opening a run's copy of the data into a warning, since that copy can be made again."""
    try:
        yield
    except UserError as error:
        if (folder / INFO_NAME).exists():
            logger.warning("%s", error)


def contradictions(stored: Mapping[str, Any], wanted: Mapping[str, Any], options: Options) -> list[str]:
    """Flags that only preparing can obey may be repeated for train, but not contradicted. A preset gives way."""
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


def _prepared_files(folder: Path) -> list[Path]:
    """The files that preparing would write. ``data.json`` is first, so that a half-deleted corpus is never used."""
    present = os.listdir(folder) if folder.is_dir() else []
    names = INFO_NAME, *sorted(filter(_LISTED_FILE.fullmatch, present)), *_OTHER_FILES
    return [folder / name for name in names if name in present]


def _is_sockeyes(folder: Path) -> bool:
    return (folder / "data.version").exists() or (folder / "shard.00000").exists()


def _read_info(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise UserError(f"--prepared-data: there is no folder {folder}.")
    if _is_sockeyes(folder):
        raise UserError(
            f"{folder} was prepared by Sockeye, whose format is another. Prepare the text again, with the flags that "
            "you used there:\n  python -m sockeye_like.prepare_data --source SOURCE --target TARGET --shared-vocab "
            "--output NEW_FOLDER"
        )
    if not (path := folder / INFO_NAME).exists():
        raise unusable(folder, f"it has no {INFO_NAME}, so it is no prepared corpus or was left unfinished")
    try:
        stored = json.loads(read_file(path))
        check_format(stored, PREPARED_FORMAT, folder)
        info = migrate_prepared(stored)
        if info["digest"] not in (None, _digest_of_info(stored)):
            raise ValueError(info["digest"])
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise unusable(folder, f"{INFO_NAME} is damaged") from error
    return info


def _digest_of_info(info: Mapping[str, Any]) -> str:
    content = {key: value for key, value in info.items() if key != "digest"}
    return digest_of(json.dumps(content, sort_keys=True).encode())


def _changed_by_user(folder: Path, present: Iterable[Path]) -> Iterator[Path]:
    """Files with one of our names that ``data.json`` does not record, and held-out text that was corrected."""
    try:
        groups = [group for group in _read_info(folder).values() if isinstance(group, dict)]
    except UserError:
        return
    for path in present:
        if _LISTED_FILE.fullmatch(path.name):
            digests = [group[path.name] for group in groups if path.name in group]
            if not digests or (path.name.startswith("held_out") and digest_of(path.read_bytes()) not in digests):
                yield path
