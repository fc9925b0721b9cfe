"""The files in ``training_state/``. A state is one file, so a save commits in one rename."""

import logging
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.runtime.weight_files import save_tensors

logger = logging.getLogger(__name__)

FORMAT = 1

State = dict[str, Any]


class StateFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        #: The file that was last read or written, and so is known to be whole
        self._sound: Path | None = None

    def paths(self) -> list[Path]:
        """Newest first."""
        found = [path for path in self._folder.glob("state.*.pt") if re.fullmatch(r"state\.\d+\.pt", path.name)]
        return sorted(found, key=_serial, reverse=True)

    def load(self) -> State | None:
        paths = self.paths()
        for path in paths:
            try:
                state = _read(path)
            except UserError:
                raise
            except Exception as error:
                logger.warning("%s is damaged (%s). Falling back to the state before it.", path, type(error).__name__)
                continue
            self._sound = path
            return state
        if paths:
            raise UserError(
                f"Every training state in {self._folder} is damaged. Restore one from a backup, or start afresh with "
                "another --output or with --overwrite-output. The weight files still work."
            )
        return None

    def commit(self, state: State) -> None:
        """Afterwards the new state is left, and the last sound one to fall back on."""
        earlier = self.paths()
        path = self._folder / f"state.{_serial(earlier[0]) + 1 if earlier else 1:06d}.pt"
        save_tensors({"format": FORMAT, **state}, path)
        for old in earlier:
            if old != self._sound:
                old.unlink()
        self._sound = path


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
