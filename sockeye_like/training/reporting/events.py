"""TensorBoard's files. They are written here and now: its own writer has a thread that a full disk kills for good."""

import io
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from sockeye_like.runtime.files import replacing, write_file
from sockeye_like.runtime.reports import GrowingFile, surviving


class Events:
    def __init__(self, folder: Path, first_update: int) -> None:
        self._folder = folder
        # TensorBoard reads the files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{socket.gethostname()}.{os.getpid()}"
        self._file = GrowingFile(folder / name, has_own_folder=True)
        # A start hides what a killed run logged after its last save.
        self._opening = [
            Event(wall_time=time.time(), step=first_update, file_version="brain.Event:2"),
            Event(wall_time=time.time(), step=first_update, session_log=SessionLog(status=SessionLog.START)),
        ]

    def add_scalars(self, scalars: Mapping[str, Any], update: int) -> None:
        values = [Summary.Value(tag=name, simple_value=one) for name, one in scalars.items() if one is not None]
        records = io.BytesIO()
        for event in (*self._opening, Event(wall_time=time.time(), step=update, summary=Summary(value=values))):
            RecordWriter(records).write(event.SerializeToString())
        self._opening = []
        self._file.append(records.getvalue())

    def add_embeddings(self, tables: Mapping[str, tuple[NDArray[Any], Sequence[str]]], update: int) -> None:
        """For the projector. Each table has a token for each row."""
        entries = []
        with surviving(self._folder):
            for name, (vectors, tokens) in tables.items():
                own = f"{update:05d}/{name}"
                (self._folder / own).mkdir(parents=True, exist_ok=True)
                write_file(self._folder / own / "metadata.tsv", "".join(f"{token}\n" for token in tokens).encode())
                with replacing(self._folder / own / "tensors.tsv") as file:
                    np.savetxt(file, vectors, "%.9g", "\t")
                entries.append(
                    f'embeddings {{\n  tensor_name: "{name}:{update:05d}"\n  metadata_path: "{own}/metadata.tsv"\n'
                    f'  tensor_path: "{own}/tensors.tsv"\n}}\n'
                )
            if entries:
                write_file(self._folder / "projector_config.pbtxt", "".join(entries).encode())

    def close(self) -> None:
        self._file.flush()
