"""Changing files so that a crash leaves the old content or the new, never a part."""

import errno
import filecmp
import functools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sockeye_like.runtime.ownership import check_owned, may_write

logger = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".partial"

#: How file systems say that they lack a feature, as against failing at it
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES, errno.EBADF}


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is whole and on disk."""
    partial = _fresh_partial(path)
    try:
        with partial.open("wb") as file:
            yield file
            sync(file)
        check_owned(path)
        os.replace(partial, path)
    except BaseException:
        if may_write(partial):
            partial.unlink(missing_ok=True)
        raise
    sync_folder(path.parent)


def write_file(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def copy_file(source: Path, path: Path) -> None:
    with source.open("rb") as original, replacing(path) as file:
        shutil.copyfileobj(original, file, 2**20)


def is_copy(path: Path, original: Path) -> bool:
    """Whether `path` has the content of `original`, and would keep it if that were replaced."""
    return not path.is_symlink() and filecmp.cmp(path, original, shallow=False)


def write_link(path: Path, target: str) -> bool:
    """Returns False, and leaves `path` alone, on a disk without symbolic links."""
    partial = _fresh_partial(path)
    try:
        os.symlink(target, partial)
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            return False
        raise
    os.replace(partial, path)
    sync_folder(path.parent)
    return True


def delete(path: Path) -> None:
    check_owned(path)
    path.unlink(missing_ok=True)


def sync(file: BinaryIO) -> None:
    file.flush()
    with _where_supported(Path(file.name).parent):
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    with _where_supported(folder):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _where_supported(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        _warn_of_no_sync(folder.stat().st_dev)


@functools.cache
def _warn_of_no_sync(disk: int) -> None:
    logger.warning("The output's disk does not fully support fsync, so a power cut may undo the latest saves.")


def _fresh_partial(path: Path) -> Path:
    # The leading dot keeps it out of patterns such as params.*
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    # The folder's last owner may still be writing to one of this name.
    check_owned(path)
    if os.path.lexists(partial):
        partial.unlink(missing_ok=True)
    return partial
