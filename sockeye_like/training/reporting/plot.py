"""``training.png``: the metrics of the checkpoints against the updates."""

import math
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.runtime.files import replacing
from sockeye_like.training.checkpoint.history import Criterion, Row, loss_name


def draw(rows: Sequence[Row], criterion: Criterion, scores: Sequence[str], path: Path) -> None:
    """`scores` are metrics to show beside the loss and the rate, where the rows have them."""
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
