"""Where training states are kept: the interface that the trainer uses, and its implementation with one file a state."""

import logging
import re
import zipfile
from pathlib import Path
from typing import Any, Protocol

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.runtime.weight_files import save_tensors
from sockeye_like.training.distributed.workers import Workers

logger = logging.getLogger(__name__)

FORMAT = 1

#: All that a resume needs, as plain containers and tensors. Most entries are small and the same on every worker.
#: Three are large, and each worker has only its own part of them, as its `Parallelism` divides them:
#: "learner" is the training step's state, "best" the same at the best checkpoint, and "validated" the weights of
#: the newest checkpoint.
State = dict[str, Any]

_NO_PART: State = {"learner": {}, "best": None, "validated": None}


class StateStore(Protocol):
    """Every worker calls `load` and `commit`, and the store decides which of them read and write.

    If either fails on one worker, it raises on all.
    """

    def paths(self) -> list[Path]:
        """The committed states, newest first. Their names start with ``state.``. One worker may call this alone."""

    def load(self) -> State | None:
        """The newest undamaged state, with this worker's part of it. None if nothing was ever committed."""

    def commit(self, state: State) -> None:
        """Save atomically: after a crash, `load` gives either this state or the one before it."""


class StateFiles:
    """A `StateStore` for data parallelism. The primary writes each state as one file, which commits in one rename."""

    def __init__(self, folder: Path, workers: Workers) -> None:
        self._folder = folder
        self._workers = workers
        #: The file that was last read or written, and so is known to be undamaged
        self._intact: Path | None = None

    def paths(self) -> list[Path]:
        found = [path for path in self._folder.glob("state.*.pt") if re.fullmatch(r"state\.\d+\.pt", path.name)]
        return sorted(found, key=_serial, reverse=True)

    def load(self) -> State | None:
        state = self._workers.primary_only(self._read_newest)
        small_entries = self._workers.broadcast(state and state | _NO_PART)
        return state or small_entries

    def commit(self, state: State) -> None:
        self._workers.primary_only(lambda: self._write(state))

    def _read_newest(self) -> State | None:
        paths = self.paths()
        for path in paths:
            try:
                state = _read(path)
            except UserError:
                raise
            except Exception as error:
                logger.warning("%s is damaged (%s). Falling back to the state before it.", path, type(error).__name__)
                continue
            self._intact = path
            return state
        if paths:
            raise UserError(
                f"Every training state in {self._folder} is damaged. Restore one from a backup, or start afresh with "
                "another --output or with --overwrite-output. The weight files still work."
            )
        return None

    def _write(self, state: State) -> None:
        """Two files remain: the new state, and the last undamaged one to fall back on."""
        earlier = self.paths()
        path = self._folder / f"state.{_serial(earlier[0]) + 1 if earlier else 1:06d}.pt"
        save_tensors({"format": FORMAT, **state}, path)
        for old in earlier:
            if old != self._intact:
                old.unlink()
        self._intact = path


def _serial(path: Path) -> int:
    return int(path.name.split(".")[1])


def _read(path: Path) -> State:
    # torch writes checksums but does not test them.
    with zipfile.ZipFile(path) as archive:
        if member := archive.testzip():
            raise zipfile.BadZipFile(member)
    state: State = torch.load(path, map_location="cpu", weights_only=True)
    if state["format"] > FORMAT:
        raise UserError(f"{path} has format {state['format']}, but this release reads up to {FORMAT}. Upgrade.")
    return state
