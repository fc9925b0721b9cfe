"""The two kinds of checksum, SHA-256 for files that are read whole and CRC-32 for large data, and a model's list.

``checksums.sha256`` has the format of ``sha256sum``. It leaves out our weight files, which hold CRCs of their own, so
that users may replace them.
"""

import functools
import hashlib
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from sockeye_like.core.errors import UserError
from sockeye_like.storage.files import explaining_read_errors, read_file

CHECKSUMS_NAME = "checksums.sha256"
_BLOCK_BYTES = 2**18
_DIGEST_DIGITS = 16


def checksum_of(content: bytes) -> str:
    return _sha256([content])


def digest_of(content: bytes | Iterable[bytes]) -> str:
    """A SHA-256 that is cut short for records and messages. Large content may come in parts."""
    return _sha256([content] if isinstance(content, bytes) else content)[:_DIGEST_DIGITS]


def digests_of(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: digest_of(content) for name, content in files.items()}


def crc32_of(block: bytes | memoryview) -> int:
    return zlib.crc32(block)


def crc32_of_file(path: Path) -> int:
    return functools.reduce(lambda crc, block: zlib.crc32(block, crc), _blocks(path, _BLOCK_BYTES), 0)


def crc32_of_blocks(path: Path, block_bytes: int) -> Iterator[int]:
    return map(crc32_of, _blocks(path, block_bytes))


def checksums_file(files: Mapping[str, bytes]) -> bytes:
    return "".join(f"{checksum_of(content)}  {name}\n" for name, content in files.items()).encode()


def checksums_of_folder(folder: Path) -> bytes:
    """A ``checksums.sha256`` for all the files under `folder`, however large."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return "".join(f"{_checksum_of_file(path)}  {path.relative_to(folder).as_posix()}\n" for path in paths).encode()


def listed_checksums(folder: Path) -> dict[str, str]:
    """The checksums by file name. A folder may have no list, as Sockeye's have none."""
    path, checksums = folder / CHECKSUMS_NAME, {}
    for line in filter(None, read_file(path).decode(errors="replace").splitlines()) if path.is_file() else ():
        if not (entry := re.fullmatch(r"([0-9a-f]{64}) [ *](?:\./)?([^/\0][^\0]*)", line)):
            raise UserError(f"{path} is damaged. Copy it again, or delete it to use the model unchecked.")
        checksums[entry[2]] = entry[1]
    return checksums


def check_model_files(folder: Path, inside: str = "") -> None:
    """Checks all listed files, or only those `inside` one subfolder."""
    for name, checksum in listed_checksums(folder).items():
        if inside and not name.startswith(f"{inside}/"):
            continue
        # Not every reader would miss it: some files only override defaults.
        if not os.path.isfile(path := folder / name):
            raise UserError(f"{path} is missing. Copy it again, or delete its line in {folder / CHECKSUMS_NAME}.")
        # Git on Windows changes the line ends of text, which does it no harm.
        if checksum != _checksum_of_file(path) and checksum != _sha256(_with_unix_line_ends(path)):
            raise UserError(
                f"{path} is damaged or was edited: it does not match its checksum. Copy it again, or if you edited "
                f"it on purpose, delete its line in {folder / CHECKSUMS_NAME}."
            )


def _sha256(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _checksum_of_file(path: Path) -> str:
    with explaining_read_errors(path):
        return _sha256(_blocks(path, _BLOCK_BYTES))


def _with_unix_line_ends(path: Path) -> Iterator[bytes]:
    held = b""
    with explaining_read_errors(path):
        for block in _blocks(path, _BLOCK_BYTES):
            block = held + block
            # Git leaves a file with a zero byte alone, so weights need no second reading.
            if b"\0" in block:
                yield block
                return
            # The LF of a last CR may be in the next block.
            held = b"\r" if block.endswith(b"\r") else b""
            yield block.removesuffix(held).replace(b"\r\n", b"\n")
    yield held


def _blocks(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb", buffering=2**18) as file:
        yield from iter(lambda: file.read(size), b"")
