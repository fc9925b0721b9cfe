"""``training.png``, on rank zero. A failure to write it does not end a run."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from sockeye_like.storage.files import replacing
from sockeye_like.storage.reports import surviving
from sockeye_like.training.checkpoint.history import MonitoredMetric, Row, loss_name

_SECONDS_BETWEEN_PLOTS = 20
_MOST_RATES = 2000


class Charts:
    def __init__(self, folder: Path, monitored: MonitoredMetric, scores: Sequence[str]) -> None:
        self._folder = folder
        self._monitored = monitored
        self._scores = ["accuracy", *scores]
        self._drawn_at = -math.inf
        self._undrawn: Sequence[Row] = ()
        self._rates: dict[int, float] = {}
        self._updates_between_rates = 1

    def add_learning_rate(self, rate: float, update: int) -> None:
        if update % self._updates_between_rates == 0:
            self._rates[update] = rate
        if len(self._rates) > _MOST_RATES:
            self._updates_between_rates *= 2
            self._rates = {key: value for key, value in self._rates.items() if key % self._updates_between_rates == 0}

    def plot(self, rows: Sequence[Row]) -> None:
        """Drawing takes longer than a checkpoint of a small model, so it may be put off until the next or the end."""
        self._undrawn = rows
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_PLOTS:
            self.draw()

    def draw(self) -> None:
        if self._undrawn:
            with surviving(self._folder / "training.png"):
                draw_plot(self._undrawn, self._monitored, self._scores, self._folder / "training.png", self._rates)
            self._undrawn, self._drawn_at = (), time.monotonic()


def draw_plot(
    rows: Sequence[Row], monitored: MonitoredMetric, scores: Sequence[str], path: Path, rates: Mapping[int, float]
) -> None:
    """Plots the loss, those `scores` that the rows have, and the learning rate, with `rates` between checkpoints."""
    # It takes a second to import, and secondary workers never need it. A bare Figure needs no display.
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    loss = loss_name(rows[0])
    shown = [name for name in dict.fromkeys([monitored.name, *scores]) if name != loss]
    figure = Figure(figsize=(13, 4.6))
    figure.subplots_adjust(left=0.05, right=0.98, top=0.93, bottom=0.27, wspace=0.25)
    losses, others, rate = figure.subplots(1, 3)
    updates = [row["updates"] for row in rows]
    for axes, keys in ((losses, [f"{loss}-train", f"{loss}-val"]), (others, [f"{name}-val" for name in shown])):
        for key in keys:
            if any(row.get(key) is not None for row in rows):
                axes.plot(updates, [math.nan if row.get(key) is None else row[key] for row in rows], ".-", label=key)
    rate.plot(
        *zip(*sorted(({row["updates"]: row["learning-rate"] for row in rows} | dict(rates)).items()), strict=True)
    )
    low, high = losses.dataLim.intervaly
    if loss == "perplexity" and high > 5 * low > 0:
        losses.set_yscale("log")
        losses.yaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter()
        )
    best = monitored.best(rows)
    for axes, title in ((losses, loss), (others, "validation scores"), (rate, "learning rate")):
        axes.axvline(updates[best - 1], color="grey", linestyle=":", label=f"best: checkpoint {best}")
        axes.set(title=title, xlabel="updates")
        axes.grid(alpha=0.3)
        axes.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=3, frameon=False, fontsize=9, columnspacing=1
        )
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=90)
