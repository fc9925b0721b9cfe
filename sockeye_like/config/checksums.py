"""``checksums``: the SHA-256 of a model's config, vocabularies and the like, as ``sha256sum`` writes and checks it.

Weight files are not listed. They hold checksums of their own, so users may replace them.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from sockeye_like.core.errors import UserError

CHECKSUMS_NAME = "checksums"


def checksums_of(files: Mapping[str, bytes]) -> bytes:
    return "".join(f"{_digest(content)}  {name}\n" for name, content in files.items()).encode()


def check_model_files(folder: Path) -> None:
    """Sockeye's folders and those of release 0.1 have no list. A missing file is left for its reader to name."""
    listing = folder / CHECKSUMS_NAME
    if not listing.is_file():
        return
    for line in filter(None, _read(listing).decode(errors="replace").splitlines()):
        entry = re.fullmatch(r"([0-9a-f]{64}) [ *]([\w.-]+)", line)
        if not entry:
            raise UserError(f"{listing} is damaged. Copy it again, or delete it to use the model unchecked.")
        if not (path := folder / entry[2]).is_file():
            continue
        content = _read(path)
        # Git on Windows changes the line ends of text, which does it no harm.
        if _digest(content) != entry[1] and _digest(content.replace(b"\r\n", b"\n")) != entry[1]:
            raise UserError(
                f"{path} is damaged or was edited: it does not match its checksum. Copy it again, or if you edited "
                f"it on purpose, delete its line in {listing}."
            )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
