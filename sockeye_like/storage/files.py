"""Changing files atomically, and only in folders that are still ours.

A lock is on a file, not on its name. It says nothing once the folder has been deleted and another run has made a new
one, and some disks have no locks. So a run signs its folder, and reads the signature again before each write.
"""

import errno
import filecmp
import functools
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from sockeye_like.core.errors import RunFailed, UserError

logger = logging.getLogger(__name__)

OWNER_NAME = ".owner"
PARTIAL_SUFFIX = ".partial"
#: How file systems say that they lack a feature, as against failing at it
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES, errno.EBADF}


class FolderLost(RunFailed):
    """The output folder was deleted, moved or taken over."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} no longer belongs to this run: it was deleted or moved, or another run has taken it "
            "over. This run stops, and writes nothing more there."
        )


@dataclass(eq=False)
class _Claim:
    folder: Path
    signature: bytes
    is_lost: bool = False

    def holds(self) -> bool:
        try:
            self.is_lost = self.is_lost or (self.folder / OWNER_NAME).read_bytes() != self.signature
        except OSError as error:
            # Any other error is the disk's, and the write that follows reports it.
            self.is_lost = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
        return not self.is_lost


_claims: list[_Claim] = []


@contextmanager
def owning(folder: Path, signature: bytes) -> Iterator[None]:
    """While it lasts, this process writes under `folder` only if that still bears `signature`."""
    claim = _Claim(folder.absolute(), signature)
    _claims.append(claim)
    try:
        yield
        check_owned(folder)
    except Exception as error:
        # Whatever else has failed, such as reading a file that is gone, this is the cause.
        if not isinstance(error, FolderLost) and not claim.holds():
            raise FolderLost(claim.folder) from None
        raise
    finally:
        _claims.remove(claim)


def guard(path: Path) -> Callable[[], bool]:
    """A function that tells whether `path` may be written, also after `owning` has ended."""
    claim = _claim_on(path)
    return claim.holds if claim else lambda: True


def may_write(path: Path) -> bool:
    return guard(path)()


def check_owned(path: Path) -> None:
    """Call this before writing to `path` or deleting it."""
    if (claim := _claim_on(path)) and not claim.holds():
        raise FolderLost(claim.folder)


@contextmanager
def explaining_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_file(path: Path) -> bytes:
    with explaining_read_errors(path):
        return path.read_bytes()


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


def _claim_on(path: Path) -> _Claim | None:
    return next((claim for claim in reversed(_claims) if path.absolute().is_relative_to(claim.folder)), None)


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
    """The cache makes it one warning for each disk."""
    logger.warning("The output's disk does not fully support fsync, so a power cut may undo the latest saves.")


def _fresh_partial(path: Path) -> Path:
    # The leading dot keeps it out of patterns such as params.*
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    # The folder's last owner may still be writing to a file of this name.
    check_owned(path)
    if os.path.lexists(partial):
        partial.unlink(missing_ok=True)
    return partial


def nearest_existing(path: Path) -> Path:
    """The path itself, or the place where its first missing folder would be made."""
    return next(place for place in (path.absolute(), *path.absolute().parents) if os.path.lexists(place))
