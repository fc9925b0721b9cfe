"""The output folder: its names, which weight files are the run's, and whether a run may start in it or wipe it."""

import contextlib
import itertools
import json
import logging
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.storage.checksums import listed_checksums
from sockeye_like.storage.files import (
    OWNER_NAME,
    PARTIAL_SUFFIX,
    check_owned,
    delete,
    nearest_existing,
    write_file,
    write_link,
)
from sockeye_like.storage.locks import LOCK_NAME
from sockeye_like.storage.model_dir import CONFIG_NAME, PRETRAINED
from sockeye_like.storage.outputs import RUN_FILES, check_log
from sockeye_like.storage.run_settings import STATE_FOLDER_NAME
from sockeye_like.storage.weights import Weights, fingerprint, save_tensors
from sockeye_like.training.checkpoint.store import StateStore

logger = logging.getLogger(__name__)

WEIGHT_RECORD_NAME = "weights.json"

_FORMAT = 1
#: Stands for a fingerprint, so that a file is still known as the run's after a crash just after its rename
_BEING_WRITTEN = "being written"


class WeightRecord:
    """Knows which weight files the run has written, so that no other is replaced or pruned. Only for rank zero."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / STATE_FOLDER_NAME / WEIGHT_RECORD_NAME
        self._fingerprints: dict[str, str | None] = {}

    def load(self, assumed: Iterable[str]) -> None:
        """Without a record, the `assumed` names count as the run's."""
        try:
            self._fingerprints = dict(json.loads(self._path.read_bytes())["files"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            self._fingerprints = {name: found for name in assumed if (found := fingerprint(self._folder / name))}

    def is_foreign(self, name: str) -> bool:
        """Whether something has that name which the run did not write, or which was changed since."""
        path, recorded = self._folder / name, self._fingerprints.get(name)
        if not os.path.lexists(path):
            return False
        return not (recorded and path.is_file() and recorded in (_BEING_WRITTEN, fingerprint(path)))

    def set_aside_if_foreign(self, name: str) -> None:
        path = self._folder / name
        if self.is_foreign(name):
            free = (path.with_name(f"{name}.kept{number}") for number in itertools.count(1))
            aside = next(other for other in free if not os.path.lexists(other))
            check_owned(path)
            path.rename(aside)
            logger.warning("%s is not what this run wrote there. It is kept as %s.", path, aside.name)

    def save(self, name: str, weights: Weights) -> None:
        self.set_aside_if_foreign(name)
        self._note(name, _BEING_WRITTEN)
        save_tensors(weights, path := self._folder / name)
        self._note(name, fingerprint(path))

    def prune(self, names: Iterable[str]) -> None:
        for name in self._fingerprints.keys() & names:
            if not self.is_foreign(name):
                delete(self._folder / name)
            del self._fingerprints[name]
            self._write()

    def _note(self, name: str, value: str | None) -> None:
        self._fingerprints[name] = value
        self._write()

    def _write(self) -> None:
        write_file(self._path, json.dumps({"format": _FORMAT, "files": self._fingerprints}).encode())


_SECONDARY_LOGS = "secondary_worker_logs"
_WEIGHTS = re.compile(r"params\.(\d{5}|average)")


class OutputFolder:
    def __init__(self, path: Path, states: StateStore, model_files: Iterable[str]) -> None:
        """`model_files` are patterns for what tasks put beside the weights."""
        self.path = path
        names = "|".join([RUN_FILES, *model_files])
        #: Files with other names are never deleted or replaced.
        self._run_file = re.compile(rf"{names}|\.({names}){re.escape(PARTIAL_SUFFIX)}")
        self.state_folder = path / STATE_FOLDER_NAME
        #: Where the task keeps what all workers read, which it can make again
        self.scratch = self.state_folder / "data"
        self.states = states

    def check(self, overwrite: bool, inputs: Collection[str]) -> None:
        """Refuse what would destroy anything but the run that the user asked to overwrite. This only reads."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--output {self.path} is a file. Give a folder.")
        if not ((place := nearest_existing(self.path)).is_dir() and os.access(place, os.W_OK | os.X_OK)):
            cause = "cannot be written to" if place.is_dir() else "is not a folder"
            raise UserError(f"Cannot write to {self.path}: {place} {cause}. Choose another --output.")
        check_log(self.path / "log", inputs)
        entries = [entry for entry in self._entries() if entry.name not in (LOCK_NAME, OWNER_NAME)]
        holds_a_run = self.state_folder.is_dir() or all((self.path / name).is_file() for name in ("config", "version"))
        if overwrite:
            for path in inputs:
                if Path(path).resolve().is_relative_to(self.path.resolve()):
                    raise UserError(
                        f"--overwrite-output is refused: {self.path} holds {path}. Choose another --output."
                    )
            if entries and not holds_a_run:
                raise UserError(
                    f"--overwrite-output is refused: {self.path} is not a model folder. Choose another --output."
                )
        elif self._has_trained_weights() and not self.states.paths():
            raise UserError(
                f"{self.path} holds a trained model, but no training state that this program can resume. "
                "Choose another --output, or add --overwrite-output."
            )
        elif not (self.state_folder.is_dir() or self._was_begun_by_us()):
            for entry in self._run_files():
                # A log is appended to.
                if entry.name != "log":
                    raise UserError(f"Training would replace {entry}. Move it, or choose another --output.")

    def wipe(self) -> None:
        """The state folder is emptied first and stays, so that after a crash the folder is still taken for a run."""
        self.state_folder.mkdir(exist_ok=True)
        weights = [entry.name for entry in self._entries() if _WEIGHTS.fullmatch(entry.name)]
        (record := WeightRecord(self.path)).load(assumed=weights)
        for name in weights:
            record.set_aside_if_foreign(name)
        others = [entry for entry in self._run_files() if entry.name not in (STATE_FOLDER_NAME, PRETRAINED)]
        states = *reversed(self.states.paths()), *sorted(self.state_folder.iterdir())
        for entry in (*states, *self._pretrained_files(), *others):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (self.path / PRETRAINED).rmdir()

    def worker_folder(self, rank: int) -> Path:
        """Where that worker's log and timings go. It is made if need be."""
        if not rank:
            return self.path
        folder = self.path / _SECONDARY_LOGS / str(rank)
        check_owned(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if not write_link(folder.with_suffix(".log"), f"{rank}/log"):
            write_file(folder.with_suffix(".log"), f"This disk has no symbolic links. See {rank}/log.\n".encode())
        return folder

    def _pretrained_files(self) -> list[Path]:
        """Only those that the run has recorded count, since users keep downloaded models under the same name."""
        with contextlib.suppress(UserError):
            if listed := listed_checksums(self.path):
                return [self.path / name for name in listed if re.fullmatch(rf"{PRETRAINED}/\w[^/]*", name)]
        config = self.path / CONFIG_NAME
        is_tuned = config.is_file() and f"\n{PRETRAINED}:".encode() in config.read_bytes()
        return [self.path / PRETRAINED] if is_tuned else []

    def _has_trained_weights(self) -> bool:
        """A copy may have dropped ``params.best``, which is a link."""
        return any(re.fullmatch(r"params\.(best|0*[1-9]\d*)", entry.name) for entry in self._entries())

    def _was_begun_by_us(self) -> bool:
        """Before its first save a run's state folder may be empty, and a copy may have dropped that."""
        config = self.path / CONFIG_NAME
        return (self.path / "version").is_file() and config.is_file() and config.read_bytes().startswith(b"format: ")

    def _entries(self) -> list[Path]:
        return sorted(self.path.iterdir()) if self.path.is_dir() else []

    def _run_files(self) -> list[Path]:
        return [entry for entry in self._entries() if self._run_file.fullmatch(entry.name)]


@contextlib.contextmanager
def explaining_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFailed(
            f"Could not write to {folder}: {error.strerror or error}. What was saved earlier is intact. "
            "Free some space or fix the disk, and run the same command to resume."
        ) from error
