"""Files of tensors in plain containers. They are zip archives, whose checksums torch writes but never tests."""

import contextlib
import errno
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sockeye_like.device.memory import is_out_of_memory
from sockeye_like.storage.checksums import digest_of
from sockeye_like.storage.files import replacing

#: How a file of torch before 1.6 begins. It has no checksums.
_PICKLE_START = b"\x80"


class Damaged(Exception):
    """A stored file is damaged. The message says how."""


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
    is_verified = is_archive and check_archive(path)
    try:
        return torch.load(path, map_location=device, weights_only=True)
    except pickle.UnpicklingError:
        raise
    except Exception as error:
        # Checksums leave out an archive's headers, for which torch's reader raises RuntimeError.
        if _is_the_machines(error) or (is_verified and not isinstance(error, RuntimeError)):
            raise
        raise Damaged(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}") from error


def check_archive(path: Path) -> bool:
    """Raises `Damaged` if a CRC fails, and returns whether the archive has any."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # torch can be told to leave the checksums out, and they are then all 0.
                has_checksums = any(entry.CRC for entry in archive.infolist())
                member = archive.testzip() if has_checksums else None
        except Exception as error:
            if _is_the_machines(error):
                raise
            raise Damaged("it is cut short, or its table of contents is broken") from error
    if member:
        raise Damaged(f"{member} fails its checksum")
    return has_checksums


def is_sound(path: Path) -> bool:
    try:
        check_archive(path)
    except (Damaged, FileNotFoundError):
        return False
    return True


def fingerprint(path: Path) -> str | None:
    """A digest that a file shares with its copies. It comes from the stored CRCs, so little is read."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [(entry.CRC, entry.file_size) for entry in archive.infolist()]
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, NotImplementedError):
        return None
    return digest_of(str(members).encode())


def _is_the_machines(error: Exception) -> bool:
    """A lack of memory or a failing disk must not pass for damage. A damaged offset does give EINVAL."""
    return is_out_of_memory(error) or (isinstance(error, OSError) and error.errno not in (None, errno.EINVAL))


@contextlib.contextmanager
def _with_checksums() -> Iterator[None]:
    """The caller's program may have switched torch's CRCs off."""
    found = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(found)
