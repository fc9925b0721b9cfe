"""The settings of the demo command, and its folder."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sockeye_like.config import kinds
from sockeye_like.config.options import Options, option
from sockeye_like.core.errors import UserError
from sockeye_like.storage.files import copy_file, is_copy


@dataclass(frozen=True, kw_only=True)
class DemoSettings(Options):
    """Make a small corpus of number words, written or sung, train on it and show the output on unseen ones."""

    #: Each task has a module of its name in this package, with a function ``show``.
    task: str = option("translation", kinds.choice("translation", "lm", "speech"), "What the model does.")
    output: str = option("demo-run", kinds.FOLDER, "Where the corpus and the model go.", "-o")
    max_updates: int = option(700, kinds.integer(1), "How long to train.")


@contextlib.contextmanager
def writing_corpus(folder: Path) -> Iterator[Path]:
    """Yield a folder whose files then go to `folder`. They never vary, so one that differs there is the user's."""
    with tempfile.TemporaryDirectory(prefix="sockeye-like-") as staging:
        yield Path(staging)
        places = {path: folder / path.relative_to(staging) for path in Path(staging).rglob("*") if path.is_file()}
        for path, place in places.items():
            if os.path.lexists(place) and not is_copy(place, path):
                raise UserError(f"The demo would replace {place}. Move it, or choose another --output.")
        try:
            for path, place in places.items():
                place.parent.mkdir(parents=True, exist_ok=True)
                copy_file(path, place)
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output.") from error
