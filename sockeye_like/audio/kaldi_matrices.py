"""Kaldi's binary matrices, plain and compressed."""

import contextlib
import os
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from sockeye_like.audio.features import Features
from sockeye_like.audio.recording import Recording, Unreadable

_MARK = b"\0B"
_VALUE_TYPES = {b"FM": "<f4", b"DM": "<f8", b"CM": "u1", b"CM2": "<u2", b"CM3": "u1"}
_SIZES, _COMPRESSED_HEADER = struct.Struct("<bibi"), struct.Struct("<ffii")
#: The codes that stand for a column's least value, its lower and upper quartile, and its greatest
_QUARTILE_CODES = (0, 64, 192, 255)
_MOST_COLUMNS = 10_000


def archive_entry(key: str, matrix: NDArray[Any]) -> bytes:
    header = os.fsencode(key) + b" " + _MARK + b"FM " + _SIZES.pack(4, matrix.shape[0], 4, matrix.shape[1])
    return header + matrix.astype("<f4").tobytes()


def matrix_shape(recording: Recording) -> tuple[int, int]:
    with _opened(recording) as matrix:
        return matrix.shape_of_part


def read_matrix(recording: Recording) -> NDArray[Any]:
    with _opened(recording) as matrix:
        return matrix.values()[matrix.part]


def stored_features(recording: Recording) -> Features:
    values = read_matrix(recording)
    if not (np.abs(values) <= np.finfo(np.float16).max).all():
        raise Unreadable(f"{recording.path} holds features that are not finite, or beyond 65504")
    return values.astype(np.float16)


class _Matrix:
    def __init__(self, file: BinaryIO, part: tuple[slice, slice]) -> None:
        start, self._file, self.part = file.tell(), file, part
        head = file.read(6)
        self._kind = head[2:].partition(b" ")[0]
        if not head.startswith(_MARK) or self._kind not in _VALUE_TYPES:
            raise ValueError("no binary matrix begins there; copy-feats makes a text archive binary")
        file.seek(start + len(_MARK) + len(self._kind) + 1)
        if self._kind.startswith(b"CM"):
            self._least, self._range, rows, columns = _COMPRESSED_HEADER.unpack(file.read(_COMPRESSED_HEADER.size))
        else:
            _, rows, _, columns = _SIZES.unpack(file.read(_SIZES.size))
        self.shape, self._type = (rows, columns), np.dtype(_VALUE_TYPES[self._kind])
        size = columns * (rows * self._type.itemsize + (8 if self._kind == b"CM" else 0))
        if rows < 0 or not 0 <= columns <= _MOST_COLUMNS or file.tell() + size > os.fstat(file.fileno()).st_size:
            raise ValueError(f"the file cannot hold its matrix of {rows} x {columns}")
        self.shape_of_part = len(range(rows)[part[0]]), len(range(columns)[part[1]])
        if self.shape_of_part[0] and not self.shape_of_part[1]:
            raise ValueError("its frames have no values")

    def values(self) -> NDArray[Any]:
        rows, columns = self.shape
        if self._kind == b"CM":
            quartiles = self._expanded(self._read(np.dtype("<u2"), columns, 4))
            pairs = zip(self._read(self._type, columns, rows), quartiles, strict=True)
            return (
                np.array([np.interp(codes, _QUARTILE_CODES, marks) for codes, marks in pairs]).reshape(columns, rows).T
            )
        values = self._read(self._type, rows, columns)
        return self._expanded(values) if self._kind.startswith(b"CM") else values

    def _read(self, dtype: np.dtype[Any], rows: int, columns: int) -> NDArray[Any]:
        return np.frombuffer(self._file.read(rows * columns * dtype.itemsize), dtype).reshape(rows, columns)

    def _expanded(self, codes: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self._least + self._range / np.iinfo(codes.dtype).max * codes)


@contextlib.contextmanager
def _opened(recording: Recording) -> Iterator[_Matrix]:
    path, place = recording.path, recording.matrix
    assert place is not None
    if not os.path.isfile(path):
        raise Unreadable(f"there is no file {path}")
    try:
        with open(path, "rb") as file:
            file.seek(place.offset)
            yield _Matrix(file, (place.rows, place.columns))
    except (OSError, ValueError, struct.error) as error:
        raise Unreadable(f"{path} cannot be read at byte {place.offset}: {error}") from error
