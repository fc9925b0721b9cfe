"""The run's side of a remote tracker: it appends metrics to a queue on disk, and `sender` delivers them.

The sender is a process of its own. In a thread, a tracker's library would compete with training for Python's lock,
and draw from the random generators that an exact resume depends on.
"""

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sockeye_like.config.secrets import masked_secrets
from sockeye_like.core.errors import UserError
from sockeye_like.core.extras import install_command, installed_version, refuse_old_version
from sockeye_like.core.tracker_names import TRACKERS
from sockeye_like.storage.reports import GrowingFile
from sockeye_like.storage.run_settings import STATE_FOLDER_NAME
from sockeye_like.training.reporting.trackers import sender
from sockeye_like.training.reporting.trackers.tracker import Status

logger = logging.getLogger(__name__)

#: The user has asked for a tracker, not for reports to its makers.
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
_SECONDS_AFTER_A_SIGNAL = 2
_LATER = "The same command sends the rest, also once the run has ended."


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        if not installed_version(TRACKERS[name].library):
            raise UserError(f"--tracker {name} needs the extra {name}: {install_command(name)}")
        refuse_old_version(TRACKERS[name].library, f"--tracker {name}")


class Relay:
    """A `Tracker` that waits for nothing, except at its end for at most `patience` seconds."""

    def __init__(self, name: str, model_folder: Path, patience: float) -> None:
        self._spec, self._run_name, self._patience = TRACKERS[name], str(model_folder), patience
        self._queue = GrowingFile(model_folder / STATE_FOLDER_NAME / f"tracker.{name}.jsonl")
        self._process: subprocess.Popen[bytes] | None = None
        self._listener = threading.Thread(target=self._listen, name=name, daemon=True)

    def start(self, settings: Mapping[str, Any], update: int) -> None:
        # A kill may have left half a line.
        self._queue.append(b"\n")
        # The sender imports only from where this process does, and so not a ``tokenize.py`` in the working folder.
        environment = _NO_TELEMETRY | os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", sender.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment,
                # Otherwise a stop signal to the process group would end it too early.
                start_new_session=True,
            )
        except OSError as error:
            logger.warning(f"The process for %s cannot start: %s. {_LATER}", self._spec.title, error.strerror)
            return
        self._listener.start()
        queue = str(self._queue.path)
        self._tell(sender.Launch(self._spec.tracker, queue, self._run_name, dict(settings), update, self._patience))

    def log(self, scalars: Mapping[str, float], update: int, time: float) -> None:
        self._queue.append(f"{json.dumps({'scalars': scalars, 'update': update, 'time': time})}\n".encode())

    def end(self, status: Status) -> None:
        self._queue.flush()
        if not self._process:
            return
        self._tell(status, is_last=True)
        if status == "interrupted":
            # A signal leaves little time. The sender finishes by itself, or else the resume does.
            self._listener.join(_SECONDS_AFTER_A_SIGNAL)
            return
        self._listener.join(self._patience)
        self._process.kill()
        self._listener.join()

    def _tell(self, message: object, is_last: bool = False) -> None:
        assert self._process and self._process.stdin
        pipe = self._process.stdin
        # The listener reports a sender that has ended.
        with contextlib.suppress(OSError), pipe if is_last else contextlib.nullcontext():
            pipe.write(f"{json.dumps(message)}\n".encode())
            pipe.flush()

    def _listen(self) -> None:
        assert self._process and self._process.stdout
        title = self._spec.title
        with self._process.stdout as news:
            for is_trouble, text in map(json.loads, news):
                if is_trouble:
                    message = "%s cannot be reached or used. Training goes on, and its metrics are kept for it. %s"
                    logger.warning(message, title, masked_secrets(text))
                else:
                    logger.info("%s: %s", title, masked_secrets(text))
        if self._process.wait():
            logger.warning(f"%s lacks part of this run. {_LATER}", title)
