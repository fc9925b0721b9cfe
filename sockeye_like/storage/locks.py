"""Locks on folders. The system releases them when their process dies, so none is ever stale."""

import contextlib
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import portalocker

from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.storage.files import OWNER_NAME, PARTIAL_SUFFIX, FolderLost

logger = logging.getLogger(__name__)

LOCK_NAME = ".lock"


@contextlib.contextmanager
def writing(folder: Path, refusal: str) -> Iterator[Callable[[], bytes]]:
    """Hold `folder` alone, making it if need be, or raise `refusal` at once.

    Gives the function that signs the folder, to be called before the first write. See `files.owning`.
    """
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((folder / LOCK_NAME).open("a+b", buffering=0))
            if not _lock(file, portalocker.LockFlags.EXCLUSIVE, refusal, stack):
                file.truncate(0)
                file.write(f"{os.getpid()} {file.fileno()}".encode())
                logger.warning(
                    "The disk of %s has no file locks, so a second run there may not be refused. If one starts from "
                    "another machine, it takes the folder over and this one stops.",
                    folder,
                )
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output.") from error
        yield lambda: _sign(folder, file)


@contextlib.contextmanager
def creating_folder(path: Path) -> Iterator[Path]:
    """A place to build a folder, which appears at `path` whole or not at all. What a kill has left there goes first."""
    staging = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    if os.path.lexists(staging) and not (staging.is_dir() and set(os.listdir(staging)) <= {LOCK_NAME, "content"}):
        raise UserError(f"{staging} is in the way. Move it, or choose another --output.")
    with writing(staging, f"Another command is writing {path}. Wait for it, or choose another --output."):
        try:
            shutil.rmtree(staging / "content", ignore_errors=True)
            yield staging / "content"
            (staging / "content").replace(path)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def reading(folder: Path, refusal: str) -> Iterator[None]:
    """Hold `folder` beside other readers, or raise `refusal` at once. It may be read-only."""
    with contextlib.ExitStack() as stack:
        if (folder / LOCK_NAME).exists():
            _lock(stack.enter_context((folder / LOCK_NAME).open("rb")), portalocker.LockFlags.SHARED, refusal, stack)
        yield


def _sign(folder: Path, lock: IO[bytes]) -> bytes:
    try:
        if not os.path.samestat((folder / LOCK_NAME).stat(), os.fstat(lock.fileno())):
            raise FolderLost(folder)
        signature = uuid.uuid4().hex.encode()
        (folder / OWNER_NAME).write_bytes(signature)
    except FileNotFoundError:
        raise FolderLost(folder) from None
    except OSError as error:
        raise RunFailed(f"Could not write to {folder}: {error.strerror}. Fix that and run again.") from error
    return signature


def _lock(file: IO[bytes], kind: portalocker.LockFlags, refusal: str, stack: contextlib.ExitStack) -> bool:
    """Returns False on a disk without locks."""
    try:
        portalocker.lock(file, kind | portalocker.LockFlags.NON_BLOCKING)
    except portalocker.AlreadyLocked as error:
        raise UserError(refusal) from error
    except portalocker.LockException:
        if _has_a_live_writer(file):
            raise UserError(refusal) from None
        return False
    # Closing would not do, since a forked process shares the lock.
    stack.callback(portalocker.unlock, file)
    return True


def _has_a_live_writer(file: IO[bytes]) -> bool:
    """Only a writer on this machine is found. On a disk without locks, it notes its process id and descriptor."""
    try:
        file.seek(0)
        process, descriptor = map(int, file.read().split())
        link = Path(f"/proc/{process}/fd/{descriptor}")
        is_ours = (process, descriptor) == (os.getpid(), file.fileno())
        if is_ours or not os.path.samestat(link.stat(), os.fstat(file.fileno())):
            return False
        # A reader may have come by the same descriptor since.
        return bool(link.lstat().st_mode & 0o200)
    except (OSError, ValueError):
        return False
