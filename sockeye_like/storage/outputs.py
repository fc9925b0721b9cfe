"""Where a command's results go, and its progress bar."""

import bz2
import contextlib
import functools
import gzip
import lzma
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm import tqdm

from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.core.extras import import_extra


def _open_zstd(path: str, mode: str) -> Any:
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return import_extra(module, "data", f"The compression of {path}").open(path, mode)


_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}


def is_a_file(output: str | None) -> bool:
    """Whether `output` is a regular file or will become one, as opposed to a pipe or a device."""
    return bool(output and not output.startswith("/dev/std") and (os.path.isfile(output) or not os.path.exists(output)))


@contextlib.contextmanager
def writing_lines(path: str | None) -> Iterator[Callable[[Iterable[str]], None]]:
    """A function that writes lines at once, in UTF-8 whatever the locale, to `path` or to standard output."""
    with writing_bytes(path, "--output") as write:
        yield lambda lines: write("".join(f"{line}\n" for line in lines).encode())


def compressed_opener(path: str) -> Callable[..., Any] | None:
    """The ending of a file's name tells its compression, in reading and in writing."""
    return _OPENERS.get(os.path.splitext(path)[1].lower())


def is_compressed(path: str) -> bool:
    return compressed_opener(path) is not None


@contextlib.contextmanager
def writing_bytes(path: str | None, flag: str) -> Iterator[Callable[[bytes], None]]:
    opener: Callable[..., Any] = compressed_opener(path or "") or functools.partial(open, buffering=0)
    try:
        stream = opener(path, "wb") if path else sys.stdout.buffer
    except OSError as error:
        raise UserError(f"{flag}: cannot write {path}: {error.strerror}.") from error

    @contextlib.contextmanager
    def reporting_failure() -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise RunFailed(f"Could not write {path or 'the output'}: {error.strerror}.") from error

    def write(content: bytes) -> None:
        with reporting_failure():
            rest = memoryview(content)
            while rest:
                rest = rest[stream.write(rest) :]
            # Flushing a compressor after every line would undo its work.
            if not (path and is_compressed(path)):
                stream.flush()

    try:
        yield write
    finally:
        if path:
            with reporting_failure():
                stream.close()


def progress_bar(lines: int | None, quiet: bool, output: str | None) -> "tqdm[Any]":
    """The bar shows on a terminal after two seconds, unless the results go there too."""
    hidden = quiet or (not output and sys.stdout.isatty())
    return tqdm(total=lines, unit=" lines", disable=hidden or None, delay=2, dynamic_ncols=True)
