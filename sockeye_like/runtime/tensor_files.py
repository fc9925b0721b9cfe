"""Files of tensors in plain containers. They are zip archives, whose checksums torch writes but never tests."""

import contextlib
import hashlib
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sockeye_like.runtime.files import replacing

#: How a file of torch before 1.6 begins. It has no checksums.
_PICKLE_START = b"\x80"


class Damaged(Exception):
    """Its text says how."""


def save_tensors(content: Any, path: Path) -> None:
    with replacing(path) as file, _with_checksums():
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # After a failed write, torch's writer fails again as it closes and hides the cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def load_tensors(path: Path, device: str = "cpu") -> Any:
    """A file that holds objects raises UnpicklingError."""
    with path.open("rb") as file:
        is_archive = file.read(1) != _PICKLE_START or zipfile.is_zipfile(file)
    if is_archive:
        check_archive(path)
    try:
        return torch.load(path, map_location=device, weights_only=True)
    except (pickle.UnpicklingError, MemoryError):
        raise
    except Exception as error:
        # A machine that is short of memory must not take a sound state for a damaged one.
        if "allocate memory" in str(error):
            raise
        raise Damaged(type(error).__name__) from error


def check_archive(path: Path) -> None:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # torch can be told to leave the checksums out, and they are then all 0.
                member = archive.testzip() if any(one.CRC for one in archive.infolist()) else None
        except Exception as error:
            raise Damaged("it is cut short, or its table of contents is broken") from error
    if member:
        raise Damaged(f"{member} fails its checksum")


def is_sound(path: Path) -> bool:
    try:
        check_archive(path)
    except (Damaged, FileNotFoundError):
        return False
    return True


def fingerprint(path: Path) -> str | None:
    """The same for a file and its copies. It comes from the stored checksums, so little is read."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [(one.CRC, one.file_size) for one in archive.infolist()]
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, NotImplementedError):
        return None
    return hashlib.sha256(str(members).encode()).hexdigest()[:16]


@contextlib.contextmanager
def _with_checksums() -> Iterator[None]:
    """The caller's program may have switched them off."""
    found = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(found)
