"""TensorBoard's events and embeddings. A failure to write them does not end a run."""

import io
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
from sockeye_like.training.reporting.trackers.tracker import Status

_FOLDER_NAME = "tensorboard"


class TensorBoardTracker:
    def __init__(self, model_folder: Path) -> None:
        # TensorBoard reads the files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{socket.gethostname()}.{os.getpid()}"
        # SummaryWriter's thread dies at its first failed write, and all later events are lost.
        self._events = GrowingFile(model_folder / _FOLDER_NAME / name, has_own_folder=True)
        self._opening: list[Event] = []

    def start(self, settings: Mapping[str, Any], update: int) -> None:
        # A start hides what a killed run logged after its last save.
        self._opening = [
            Event(wall_time=time.time(), step=update + 1, file_version="brain.Event:2"),
            Event(wall_time=time.time(), step=update + 1, session_log=SessionLog(status=SessionLog.START)),
        ]

    def log(self, scalars: Mapping[str, float], update: int, time: float) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        records = io.BytesIO()
        for event in (*self._opening, Event(wall_time=time, step=update, summary=Summary(value=values))):
            RecordWriter(records).write(event.SerializeToString())
        self._opening = []
        self._events.append(records.getvalue())

    def end(self, status: Status) -> None:
        self._events.flush()


def write_embeddings(model_folder: Path, tokens: Mapping[str, Sequence[str]], update: int) -> None:
    """Writes the best weights' embeddings for the projector. `tokens` names the rows of each."""
    weights, config, folder = load_weights(model_folder / BEST_NAME), ProjectorConfig(), model_folder / _FOLDER_NAME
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
