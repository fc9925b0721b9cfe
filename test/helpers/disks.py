"""What disks and copies do to files."""

import errno
import os
import zipfile

from sockeye_like.storage import files


def flip_a_bit(path, offset=None):
    """By default in the middle of the file."""
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if offset is None else offset] ^= 1
    path.write_bytes(content)


def spoil_a_tensor(path):
    """torch itself still loads the file."""
    with zipfile.ZipFile(path) as archive:
        tensor = archive.read(max((member for member in archive.infolist() if "/data/" in member.filename), key=_size))
    flip_a_bit(path, path.read_bytes().index(tensor))


def _size(member):
    return member.file_size


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def without_links(monkeypatch):
    monkeypatch.setattr(os, "symlink", failing(errno.EPERM))


def without_locks(monkeypatch):
    monkeypatch.setattr("portalocker.portalocker.LOCKER", failing(errno.ENOSYS))


def without_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    files._warn_of_no_sync.cache_clear()
