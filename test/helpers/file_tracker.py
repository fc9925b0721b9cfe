"""A tracker that lists its calls in the folder ``$FILE_TRACKER``. A file ``down`` or ``stuck`` there is a fault."""

import json
import os
import time
import uuid
from pathlib import Path


def calls_in(folder):
    path = folder / "calls"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class FileTracker:
    def __init__(self, run):
        self._folder, self.id, self.place = Path(os.environ["FILE_TRACKER"]), run.id or uuid.uuid4().hex, "here"
        print("Libraries talk.")

    def start(self, settings, update):
        self._note(settings=settings)

    def log(self, scalars, update, time):
        self._note(scalars=scalars, update=update)

    def end(self, status):
        self._note(status=status)

    def _note(self, **call):
        if (self._folder / "down").exists():
            raise ConnectionError("down")
        if (self._folder / "stuck").exists():
            time.sleep(300)
        with (self._folder / "calls").open("a") as calls:
            calls.write(json.dumps({"id": self.id, **call}) + "\n")
