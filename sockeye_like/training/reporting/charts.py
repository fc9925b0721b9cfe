"""TensorBoard events and the plot, on the primary worker. They are for the eye, so no failure of theirs ends a run."""

import contextlib
import io
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sockeye_like.runtime.weight_files import BEST_NAME, load_weights
from sockeye_like.training.checkpoint.history import Criterion, Row
from sockeye_like.training.reporting import plot

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_PLOTS = 20


class Charts:
    def __init__(self, folder: Path, criterion: Criterion, scores: Sequence[str], first_update: int) -> None:
        self._folder = folder
        self._criterion = criterion
        self._scores = ["accuracy", *scores]
        self._first_update = first_update
        self._writer: Any = None
        self._drawn_at = -math.inf
        self._undrawn: Sequence[Row] = ()

    def add_scalars(self, scalars: Mapping[str, Any], update: int) -> None:
        with self._surviving("TensorBoard events"):
            self._open()
            for name, value in scalars.items():
                if value is not None:
                    self._writer.add_scalar(name, value, update)
            self._writer.flush()

    def add_embeddings(self, tokens: Mapping[str, Sequence[str]], update: int) -> None:
        """Of the best weights."""
        weights = load_weights(self._folder / BEST_NAME)
        # The writer chats on standard output, which is for results.
        with self._surviving("the embeddings"), contextlib.redirect_stdout(io.StringIO()):
            self._open()
            for name, own in tokens.items():
                self._writer.add_embedding(weights[name].float(), list(own), global_step=update, tag=name)

    def show(self, rows: Sequence[Row]) -> None:
        """Drawing takes longer than a checkpoint of a small model, so it may be put off until the next or the end."""
        self._undrawn = rows
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_PLOTS:
            self._draw()

    def close(self) -> None:
        self._draw()
        if self._writer is not None:
            with self._surviving("TensorBoard events"):
                self._writer.close()

    def _open(self) -> None:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # Purging hides what a killed run logged after its last save.
            self._writer = SummaryWriter(str(self._folder / "tensorboard"), purge_step=self._first_update)

    def _draw(self) -> None:
        if self._undrawn:
            with self._surviving("training.png"):
                plot.draw(self._undrawn, self._criterion, self._scores, self._folder / "training.png")
            self._undrawn, self._drawn_at = (), time.monotonic()

    @contextlib.contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            logger.warning("Could not write %s: %s.", what, error.strerror or error)
