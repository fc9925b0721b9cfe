"""``checksums.sha256``: those of a model's config, vocabularies and the like, in the format of ``sha256sum``.

Our weight files are not listed. They hold checksums of their own, so users may replace them.
"""

import contextlib
import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from sockeye_like.core.errors import UserError

CHECKSUMS_NAME = "checksums.sha256"
_BLOCK_BYTES = 2**18


def checksums_file(files: Mapping[str, bytes]) -> bytes:
    return "".join(f"{checksum_of(content)}  {name}\n" for name, content in files.items()).encode()


def checksums_of_folder(folder: Path) -> bytes:
    """Of all its files, however large."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return "".join(f"{_checksum_of_file(path)}  {path.relative_to(folder).as_posix()}\n" for path in paths).encode()


def listed_checksums(folder: Path) -> dict[str, str]:
    """Sockeye's folders and those of release 0.1 have none."""
    listing, checksums = folder / CHECKSUMS_NAME, {}
    for line in filter(None, _read(listing).decode(errors="replace").splitlines()) if listing.is_file() else ():
        if not (entry := re.fullmatch(r"([0-9a-f]{64}) [ *](?:\./)?([^/\0][^\0]*)", line)):
            raise UserError(f"{listing} is damaged. Copy it again, or delete it to use the model unchecked.")
        checksums[entry[2]] = entry[1]
    return checksums


def check_model_files(folder: Path, inside: str = "") -> None:
    """All that are listed, or only those `inside` one of its folders."""
    for name, checksum in listed_checksums(folder).items():
        if inside and not name.startswith(f"{inside}/"):
            continue
        # Not every reader would miss it: some files only override defaults.
        if not os.path.isfile(path := folder / name):
            raise UserError(f"{path} is missing. Copy it again, or delete its line in {folder / CHECKSUMS_NAME}.")
        # Git on Windows changes the line ends of text, which does it no harm.
        if checksum != _checksum_of_file(path) and checksum != _checksum_with_unix_line_ends(path):
            raise UserError(
                f"{path} is damaged or was edited: it does not match its checksum. Copy it again, or if you edited "
                f"it on purpose, delete its line in {folder / CHECKSUMS_NAME}."
            )


def checksum_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _checksum_of_file(path: Path) -> str:
    with _opened(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum_with_unix_line_ends(path: Path) -> str:
    digest, held = hashlib.sha256(), b""
    with _opened(path) as file:
        # Git leaves a file with a zero byte alone, so weights need no second reading.
        while (block := file.read(_BLOCK_BYTES)) and b"\0" not in block:
            block = held + block
            # Its line feed may be in the next block.
            held = b"\r" if block.endswith(b"\r") else b""
            digest.update(block.removesuffix(held).replace(b"\r\n", b"\n"))
    digest.update(held + block)
    return digest.hexdigest()


def _read(path: Path) -> bytes:
    with _opened(path) as file:
        return file.read()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
