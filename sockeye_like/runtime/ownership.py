"""Noticing that a folder is no longer ours.

A lock is on a file, not on its name. It says nothing once the folder has been deleted and another run has made a new
one, and some disks have no locks. So a run signs its folder, and reads the signature again before each write.
"""

import contextlib
import errno
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sockeye_like.core.errors import RunFailed

OWNER_NAME = ".owner"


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


@contextlib.contextmanager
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
    """Tells whether `path` may be written, also after `owning` has ended."""
    claim = _claim_on(path)
    return claim.holds if claim else lambda: True


def may_write(path: Path) -> bool:
    return guard(path)()


def check_owned(path: Path) -> None:
    """Before writing to `path`, or deleting it."""
    if (claim := _claim_on(path)) and not claim.holds():
        raise FolderLost(claim.folder)


def _claim_on(path: Path) -> _Claim | None:
    return next((claim for claim in reversed(_claims) if path.absolute().is_relative_to(claim.folder)), None)
