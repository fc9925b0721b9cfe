"""The folder of a demo."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from sockeye_like.errors import UserError


@contextlib.contextmanager
def writing_corpus(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output.") from error
