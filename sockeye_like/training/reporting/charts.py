"""TensorBoard events and the plot, on the primary worker. A failure to write them does not end a run."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sockeye_like.runtime.files import replacing
from sockeye_like.runtime.reports import surviving
from sockeye_like.runtime.weight_files import BEST_NAME, load_weights
from sockeye_like.training.checkpoint.history import Criterion, Row, loss_name

_SECONDS_BETWEEN_PLOTS = 20


class Charts:
    def __init__(self, folder: Path, criterion: Criterion, scores: Sequence[str], first_update: int) -> None:
        self._folder = folder
        self._criterion = criterion
        self._scores = ["accuracy", *scores]
        # Secondary workers need not import TensorBoard.
        from sockeye_like.training.reporting.events import Events

        self._events = Events(folder / "tensorboard", first_update)
        self._drawn_at = -math.inf
        self._undrawn: Sequence[Row] = ()

    def add_scalars(self, scalars: Mapping[str, Any], update: int) -> None:
        self._events.add_scalars(scalars, update)

    def add_embeddings(self, tokens: Mapping[str, Sequence[str]], update: int) -> None:
        """Of the best weights."""
        weights = load_weights(self._folder / BEST_NAME)
        tables = {name: (weights[name].float().numpy(), own) for name, own in tokens.items()}
        self._events.add_embeddings(tables, update)

    def plot(self, rows: Sequence[Row]) -> None:
        """Drawing takes longer than a checkpoint of a small model, so it may be put off until the next or the end."""
        self._undrawn = rows
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_PLOTS:
            self._draw()

    def close(self) -> None:
        self._events.close()
        self._draw()

    def _draw(self) -> None:
        if self._undrawn:
            with surviving(self._folder / "training.png"):
                draw_plot(self._undrawn, self._criterion, self._scores, self._folder / "training.png")
            self._undrawn, self._drawn_at = (), time.monotonic()


def draw_plot(rows: Sequence[Row], criterion: Criterion, scores: Sequence[str], path: Path) -> None:
    """The loss, the learning rate and those `scores` that the rows have, against the updates."""
    # It takes a second to import, and secondary workers never need it. A bare Figure needs no display.
    from matplotlib.figure import Figure

    loss = loss_name(rows[0])
    shown = [name for name in dict.fromkeys([criterion.name, *scores]) if name != loss]
    panels = {
        loss: [f"{loss}-train", f"{loss}-val"],
        "validation scores": [f"{name}-val" for name in shown],
        "learning rate": ["learning-rate"],
    }
    figure = Figure(figsize=(13, 4))
    figure.subplots_adjust(left=0.05, right=0.98, bottom=0.13, wspace=0.25)
    updates = [row["updates"] for row in rows]
    best = criterion.best(rows)
    for axes, (title, keys) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for key in keys:
            if any(row.get(key) is not None for row in rows):
                axes.plot(updates, [math.nan if row.get(key) is None else row[key] for row in rows], ".-", label=key)
        axes.axvline(updates[best - 1], color="grey", linestyle=":", label=f"best: checkpoint {best}")
        axes.set(title=title, xlabel="updates", yscale="log" if title == "perplexity" else "linear")
        axes.grid(alpha=0.3)
        axes.legend()
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=90)
