"""The settings of the demo command, and its folder."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sockeye_like.config import kinds
from sockeye_like.config.options import Options, option
from sockeye_like.core.errors import UserError


@dataclass(frozen=True, kw_only=True)
class DemoSettings(Options):
    """Make a small corpus of number words, written or sung, train on it and show the output on unseen ones."""

    #: Each has a module of its name in this package, with a function ``show``.
    task: str = option("translation", kinds.choice("translation", "lm", "speech"), "What the model does.")
    output: str = option("demo-run", kinds.FOLDER, "Where the corpus and the model go.", "-o")
    max_updates: int = option(700, kinds.integer(1), "How long to train.")


@contextlib.contextmanager
def writing_corpus(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output.") from error
