"""Locks on folders. The system releases them when their process dies, so none is ever stale."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import portalocker

from sockeye_like.core.errors import UserError

LOCK_NAME = ".lock"


@contextmanager
def writing(folder: Path, refusal: str) -> Iterator[None]:
    """Hold `folder` alone, making it if need be, or raise `refusal` at once."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / LOCK_NAME).touch()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output.") from error
    with _holding(folder, "a", portalocker.LockFlags.EXCLUSIVE, refusal):
        yield


@contextmanager
def reading(folder: Path, refusal: str) -> Iterator[None]:
    """Hold `folder` beside other readers, or raise `refusal` at once. It may be read-only."""
    if not (folder / LOCK_NAME).exists():
        yield
        return
    with _holding(folder, "r", portalocker.LockFlags.SHARED, refusal):
        yield


@contextmanager
def _holding(folder: Path, mode: str, kind: portalocker.LockFlags, refusal: str) -> Iterator[None]:
    with (folder / LOCK_NAME).open(mode) as file:
        try:
            portalocker.lock(file, kind | portalocker.LockFlags.NON_BLOCKING)
        except portalocker.AlreadyLocked as error:
            raise UserError(refusal) from error
        try:
            yield
        finally:
            portalocker.unlock(file)
