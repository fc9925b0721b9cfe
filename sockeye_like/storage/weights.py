"""Files of tensors, which are zip archives whose CRCs torch writes but never tests; weight files; and ``params.best``.

Copying a folder may turn the link into a plain file, into a stub that holds its target's name, or into nothing. So
``best.json`` records what it stands for.
"""

import contextlib
import errno
import json
import logging
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.device.memory import is_out_of_memory
from sockeye_like.storage.checksums import digest_of
from sockeye_like.storage.files import copy_file, explaining_read_errors, replacing, write_file, write_link
from sockeye_like.storage.migrations import BEST_LINK_FORMAT, migrate_best_link
from sockeye_like.storage.model_dir import BEST_NAME

logger = logging.getLogger(__name__)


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


RECORD_NAME = "best.json"

_WEIGHTS_NAME = r"params\.(?:\d+|average)"
#: An SMB share's stub has 1,067 bytes.
_LARGEST_STUB = 2048

Weights = dict[str, Tensor]


def digest_of_weights(weights: Weights) -> str:
    return digest_of(tensor.numpy(force=True).tobytes() for tensor in weights.values())


def copy_to_cpu(weights: Mapping[str, Any], dtype: torch.dtype | None = None) -> Weights:
    """Tied weights stay one tensor, and so take their room in a file once."""
    return _each(weights, lambda tensor: tensor.to("cpu", dtype if tensor.is_floating_point() else None, copy=True))


def on_cpu(weights: Mapping[str, Any]) -> Weights:
    """For weights that are saved at once. A CPU tensor is copied only if it is a view of a larger one."""
    return _each(weights, lambda tensor: tensor.to("cpu", copy=tensor.nbytes != tensor.untyped_storage().nbytes()))


def load_weights(path: Path) -> Weights:
    path = followed(path)
    if not path.is_file():
        found = sorted(other.name for other in path.parent.glob("params.*") if other.exists())
        raise UserError(f"There is no file {path}. The folder has: {', '.join(found) or 'no weight file yet'}.")
    try:
        with explaining_read_errors(path):
            weights = load_tensors(path)
    except pickle.UnpicklingError as error:
        if "zipfile format" in str(error):
            raise UserError(
                f"{path} has the format of torch before 1.6, which torch {torch.__version__} cannot read safely. Load "
                "it and save it again with torch 2.15 or older."
            ) from error
        raise UserError(f"{path} is not a file of plain tensors, and is not loaded.") from error
    except Damaged as error:
        name = f"{path} (a link to {path.readlink()})" if path.is_symlink() else path
        raise UserError(f"{name} is damaged ({error}), or is no weight file. Copy it again.") from error
    if not isinstance(weights, dict) or not all(isinstance(tensor, Tensor) for tensor in weights.values()):
        raise UserError(f"{path} is not a flat dictionary of tensors.")
    return weights


@contextlib.contextmanager
def belonging_to_the_config(path: Path) -> Iterator[None]:
    """Explains an error in loading the weights of `path` into a model."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        details = " ".join(str(error).split())[:400]
        raise UserError(f"{path} belongs to another model than the config beside it describes: {details}") from error


def followed(path: Path) -> Path:
    """The file that `path` stands for, if it is a ``params.best`` that a copy has spoiled, and otherwise `path`."""
    if path.name != BEST_NAME:
        return path
    if name := _stub_target(path):
        return path.with_name(name)
    if _is_gone(path) and (name := _recorded(path.parent)[0]) and path.with_name(name).is_file():
        logger.warning("%s is missing or empty. Using %s, which training last made the best.", path, name)
        return path.with_name(name)
    return path


def best_checkpoint(folder: Path) -> int | None:
    """The number of the checkpoint whose weights are in ``params.best``, if there is one."""
    wanted = fingerprint(followed(folder / BEST_NAME))
    files = [_recorded(folder), *((path.name, fingerprint(path)) for path in folder.glob("params.[0-9]*"))]
    numbers = [_number(name) for name, found in files if found and found == wanted]
    return max((number for number in numbers if number >= 0), default=None)


class BestLink:
    def __init__(self, folder: Path) -> None:
        self._path = folder / BEST_NAME
        self._has_copied = False

    def point_to(self, name: str, is_news: bool) -> None:
        """A file of the user's own, such as an average, is replaced only if `name` is a new best."""
        path, target = self._path, self._path.with_name(name)
        wanted, (last_name, last) = fingerprint(target), _recorded(path.parent)
        # A crash may have come between a new best's state and this.
        is_news = is_news or _number(name) > _number(last_name) >= 0
        is_plain = not (path.is_symlink() or _is_gone(path) or _stub_target(path))
        present = fingerprint(path) if is_plain else None
        is_ours = not is_plain or (present is not None and present in (wanted, last))
        if (is_news or is_ours) and not write_link(path, name):
            if not (present and present == wanted and (self._has_copied or is_sound(path))):
                copy_file(target, path)
            if not self._has_copied:
                logger.info("The disk of %s has no symbolic links, so %s is a copy.", path.parent, BEST_NAME)
            self._has_copied = True
        if (name, wanted) != (last_name, last):
            record = {"format": BEST_LINK_FORMAT, "file": name, "fingerprint": wanted}
            write_file(path.with_name(RECORD_NAME), json.dumps(record).encode())


def _each(weights: Mapping[str, Any], convert: Callable[[Tensor], Tensor]) -> Weights:
    copies: dict[tuple[object, ...], Tensor] = {}
    result: dict[str, Any] = {}
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor):
            # A custom optimizer may keep plain numbers.
            result[name] = tensor
            continue
        # A square matrix and its transpose differ only in their strides.
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in copies:
            copies[key] = convert(tensor.detach())
        result[name] = copies[key]
    return result


def _recorded(folder: Path) -> tuple[str | None, str | None]:
    """The name and fingerprint in ``best.json``. The record only helps, so one that cannot be read is ignored."""
    path = folder / RECORD_NAME
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, UserError):
        record = migrate_best_link(json.loads(path.read_bytes()), path)
        if re.fullmatch(_WEIGHTS_NAME, record["file"]):
            return record["file"], record["fingerprint"]
    return None, None


def _number(name: str | None) -> int:
    number = (name or "").removeprefix("params.")
    return int(number) if number.isdigit() else -1


def _is_gone(path: Path) -> bool:
    return not path.is_symlink() and not (path.exists() and path.stat().st_size)


def _stub_target(path: Path) -> str | None:
    """In place of a link, Git and unzip write its target's name, and an SMB share puts a header before that."""
    if not path.is_file() or path.stat().st_size > _LARGEST_STUB:
        return None
    found = re.search(rf"(?<!/)({_WEIGHTS_NAME})\s*\Z", path.read_bytes().decode("latin-1"))
    return found[1] if found else None
