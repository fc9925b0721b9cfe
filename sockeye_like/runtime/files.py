"""Changing files so that a crash leaves the old content or the new, never a part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is whole and on disk."""
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            yield file
            sync(file)
        os.replace(partial, path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    sync_folder(path.parent)


def write_file(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_link(path: Path, target: str) -> None:
    partial = _partial(path)
    partial.unlink(missing_ok=True)
    os.symlink(target, partial)
    os.replace(partial, path)
    sync_folder(path.parent)


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _partial(path: Path) -> Path:
    # The leading dot keeps it out of patterns such as params.*
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
