"""TensorBoard events and the plot, on rank zero. A failure to write them does not end a run."""

import io
import math
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig
from tensorboard.summary.writer.record_writer import RecordWriter

from sockeye_like.storage.files import replacing, write_file
from sockeye_like.storage.model_dir import BEST_NAME
from sockeye_like.storage.reports import GrowingFile, surviving
from sockeye_like.storage.weights import load_weights
from sockeye_like.training.checkpoint.history import MonitoredMetric, Row, loss_name

_SECONDS_BETWEEN_PLOTS = 20
_MOST_RATES = 2000
_TENSORBOARD = "tensorboard"


class Charts:
    def __init__(self, folder: Path, monitored: MonitoredMetric, scores: Sequence[str], first_update: int) -> None:
        self._folder = folder
        self._criterion = monitored
        self._scores = ["accuracy", *scores]
        # TensorBoard reads the files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{socket.gethostname()}.{os.getpid()}"
        # SummaryWriter's thread dies at its first failed write, and all later events are lost.
        self._events = GrowingFile(folder / _TENSORBOARD / name, has_own_folder=True)
        # A start hides what a killed run logged after its last save.
        self._opening = [
            Event(wall_time=time.time(), step=first_update, file_version="brain.Event:2"),
            Event(wall_time=time.time(), step=first_update, session_log=SessionLog(status=SessionLog.START)),
        ]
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

    def add_scalars(self, scalars: Mapping[str, Any], update: int) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items() if value is not None]
        records = io.BytesIO()
        for event in (*self._opening, Event(wall_time=time.time(), step=update, summary=Summary(value=values))):
            RecordWriter(records).write(event.SerializeToString())
        self._opening = []
        self._events.append(records.getvalue())

    def add_embeddings(self, tokens: Mapping[str, Sequence[str]], update: int) -> None:
        """Writes the best weights' embeddings for the projector. `tokens` names the rows of each."""
        weights, config, folder = load_weights(self._folder / BEST_NAME), ProjectorConfig(), self._folder / _TENSORBOARD
        with surviving(folder):
            for name, rows in tokens.items():
                metadata, tensors = (f"{update:05d}/{name}/{kind}.tsv" for kind in ("metadata", "tensors"))
                (folder / metadata).parent.mkdir(parents=True, exist_ok=True)
                write_file(folder / metadata, "".join(f"{token}\n" for token in rows).encode())
                with replacing(folder / tensors) as file:
                    np.savetxt(file, weights[name].float().numpy(), "%.9g", "\t")
                config.embeddings.add(tensor_name=f"{name}:{update:05d}", metadata_path=metadata, tensor_path=tensors)
            if tokens:
                write_file(folder / "projector_config.pbtxt", str(config).encode())

    def plot(self, rows: Sequence[Row]) -> None:
        """Drawing takes longer than a checkpoint of a small model, so it may be put off until the next or the end."""
        self._undrawn = rows
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_PLOTS:
            self._draw()

    def close(self) -> None:
        self._events.flush()
        self._draw()

    def _draw(self) -> None:
        if self._undrawn:
            with surviving(self._folder / "training.png"):
                draw_plot(self._undrawn, self._criterion, self._scores, self._folder / "training.png", self._rates)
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
