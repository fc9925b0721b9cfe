"""The weight files that a run has written. It deletes and replaces no others, whatever their names."""

import itertools
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from sockeye_like.storage.files import check_owned, delete, write_file
from sockeye_like.storage.run_settings import STATE_FOLDER_NAME
from sockeye_like.storage.tensor_files import fingerprint, save_tensors
from sockeye_like.storage.weights import Weights

logger = logging.getLogger(__name__)

WEIGHT_RECORD_NAME = "weights.json"

_FORMAT = 1
#: Stands for a fingerprint, so that a file is still known as the run's after a crash just after its rename
_BEING_WRITTEN = "being written"


class WeightRecord:
    """Only rank zero uses it."""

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
