"""Models that were converted for CTranslate2 as they were loaded, kept for the next load.

They lie in the user's cache, since a model's folder may be read-only, or the hub's. An entry is named by the digest of
its record, which has all that the conversion depends on. So a model that changes gets a new entry, never an old one.
The record is written first and marks the entry as ours. The checksums are written last and mark it as whole.
"""

import contextlib
import copy
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import portalocker
import torch

from sockeye_like.core.errors import UserError
from sockeye_like.core.extras import import_ctranslate2
from sockeye_like.core.version import __version__
from sockeye_like.families.text.family import TextFamily
from sockeye_like.storage.checksums import CHECKSUMS_NAME, check_model_files, checksum_of, checksums_of_folder
from sockeye_like.storage.files import write_file
from sockeye_like.storage.weights import followed

logger = logging.getLogger(__name__)

_FORMAT, _RECORD_NAME = 1, "conversion.json"
_SECONDS_KEPT_UNUSED = 30 * 24 * 3600
_REMEDY = "XDG_CACHE_HOME chooses another place."
#: This file holds the model's `saved_as`, which may take its weights to tell
_TYPE_NAME = "saved_as.txt"


@contextlib.contextmanager
def converted(model: TextFamily) -> Iterator[tuple[Path, str]]:
    """A folder with the model in CTranslate2's format, and its `saved_as`. A cached model's weights are not read."""
    source, options = model.source, model.options
    if source.export and source.exported_for == "ctranslate2":
        yield source.foreign_weights(), source.export.dtype
        return
    narrowed = None if options.dtype == "float32" else options.dtype

    def convert(folder: Path) -> None:
        # The copy takes torch's weights with it when it goes.
        loaded = copy.copy(model)
        loaded.convert(folder, narrowed or _narrowest_exact_type(loaded.model))
        (folder / _TYPE_NAME).write_text(loaded.saved_as)

    settings = {
        "versions": [__version__, import_ctranslate2().__version__],
        "dtype": narrowed,
        "tokens": checksum_of(json.dumps([side.vocabulary.tokens for side in model.tokenizers]).encode()),
        "start": model.frame.before_target[:1],
    }
    files = source.weight_sources(options.checkpoint)
    with cached_conversion([*files, *map(followed, files)], settings, convert) as folder:
        yield folder, (folder / _TYPE_NAME).read_text()


@contextlib.contextmanager
def cached_conversion(
    sources: Iterable[Path], settings: Mapping[str, object], convert: Callable[[Path], None]
) -> Iterator[Path]:
    """A folder that `convert` has filled, now or earlier. No other process deletes it until this is left.

    `sources` are the files that `convert` may read, and `settings` all else that its result depends on.
    """
    paths = [str(path.parent.resolve() / path.name) for path in sources]
    content = {"format": _FORMAT, "settings": settings, "sources": {path: _stamp(path) for path in paths}}
    record = json.dumps(content, indent=1, sort_keys=True).encode()
    with _shared_cache() as (cache, lock):
        entry = cache / checksum_of(record)
        if not _is_whole(entry):
            portalocker.unlock(lock)
            _wait_for(lock, portalocker.LockFlags.EXCLUSIVE)
            # Another worker may have converted it meanwhile.
            if not _is_whole(entry):
                _delete_outdated(cache)
                _fill(entry, record, convert)
        os.utime(entry)
        yield entry


@contextlib.contextmanager
def _shared_cache() -> Iterator[tuple[Path, IO[bytes]]]:
    """The cache and its lock, which loading shares and converting takes alone."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(home, "sockeye-like", "ctranslate2")
    with contextlib.ExitStack() as stack:
        try:
            cache.mkdir(parents=True, exist_ok=True)
            lock: IO[bytes] = stack.enter_context((cache / ".lock").open("a+b"))
            _wait_for(lock, portalocker.LockFlags.SHARED)
        except (OSError, portalocker.LockException) as error:
            # Containers often have no home to write to.
            logger.warning("Cannot use %s, so the model is converted at each load: %s. %s", cache, error, _REMEDY)
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sockeye-like-")))
            lock = stack.enter_context((cache / ".lock").open("a+b"))
        # Closing would not do, since a forked process shares the lock.
        stack.callback(portalocker.unlock, lock)
        yield cache, lock


def _wait_for(lock: IO[bytes], kind: portalocker.LockFlags) -> None:
    try:
        portalocker.lock(lock, kind | portalocker.LockFlags.NON_BLOCKING)
    except portalocker.AlreadyLocked:
        logger.info("Waiting for another process that converts or loads a model in %s.", Path(lock.name).parent)
        portalocker.lock(lock, kind)


def _stamp(path: str) -> list[int]:
    """The size and times of a link and its target. Unlike the time of modification, ctime cannot be set back."""
    try:
        stats = os.lstat(path), os.stat(path)
    except OSError:
        return []
    return [number for stat in stats for number in (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)]


def _is_whole(entry: Path) -> bool:
    try:
        check_model_files(entry)
    except UserError:
        return False
    return (entry / CHECKSUMS_NAME).is_file()


def _fill(entry: Path, record: bytes, convert: Callable[[Path], None]) -> None:
    logger.info("Converting the model for CTranslate2, into %s.", entry)
    shutil.rmtree(entry, ignore_errors=True)
    try:
        entry.mkdir(mode=0o700)
        write_file(entry / _RECORD_NAME, record)
        convert(entry)
        write_file(entry / CHECKSUMS_NAME, checksums_of_folder(entry))
    except OSError as error:
        raise UserError(f"Cannot convert the model into {entry.parent}: {error.strerror}. {_REMEDY}") from error
    finally:
        if not (entry / CHECKSUMS_NAME).exists():
            shutil.rmtree(entry, ignore_errors=True)


def _delete_outdated(cache: Path) -> None:
    """Delete entries that were left unfinished, have long been unused, or whose model has changed or is gone."""
    for path in cache.glob(f"*/{_RECORD_NAME}"):
        entry = path.parent
        with contextlib.suppress(OSError):
            record = path.read_bytes()
            if checksum_of(record) != entry.name or (content := json.loads(record))["format"] != _FORMAT:
                continue
            is_current = all(_stamp(source) == stamp for source, stamp in content["sources"].items())
            is_in_use = time.time() - entry.stat().st_mtime < _SECONDS_KEPT_UNUSED
            if not (is_current and is_in_use and (entry / CHECKSUMS_NAME).exists()):
                shutil.rmtree(entry)


def _narrowest_exact_type(model: torch.nn.Module) -> str:
    """A config may name half precision for weights that tuning has since left in float32."""
    for name in ("bfloat16", "float16"):
        if all(torch.equal(weight.to(getattr(torch, name)).to(weight.dtype), weight) for weight in model.parameters()):
            return name
    return "float32"
