"""The process that delivers a run's queue of metrics to one remote tracker, and notes how far it has come.

Its input is a `Launch`, and later the run's last `Status`, each a line of JSON. Its output is news for the log.
"""

import contextlib
import json
import os
import pkgutil
import sys
import threading
import time
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import portalocker

from sockeye_like.storage.files import write_file
from sockeye_like.storage.migrations import TRACKER_FORMAT, check_format
from sockeye_like.training.reporting.trackers.tracker import RemoteRun, RemoteTracker, Status

_SECONDS_BETWEEN_LOOKS, _MOST_SECONDS_BETWEEN_TRIES = 1.0, 60.0


class Launch(NamedTuple):
    #: As ``module:Class``
    tracker: str
    queue: str
    run_name: str
    settings: dict[str, Any]
    update: int
    #: The seconds that delivery may take after the run's end
    patience: float


class Sender:
    def __init__(self, launch: Launch, queue: BinaryIO, news: TextIO) -> None:
        self._launch, self._queue, self._news = launch, queue, news
        self._receipt = Path(launch.queue).with_suffix(".json")
        self._has_ended = threading.Event()
        self._status: Status = "interrupted"
        self._id: str | None = None
        #: The bytes of the queue that the tracker has
        self._sent = 0

    def await_the_end(self) -> None:
        """A run that is killed gives no status. This thread also ends the process if the tracker hangs."""
        self._status = json.loads(sys.stdin.readline() or json.dumps(self._status))
        self._has_ended.set()
        time.sleep(self._launch.patience)
        os._exit(1)

    def deliver(self) -> bool:
        """Returns whether the tracker has all of the run. An outage is told once, and outlasted."""
        self._read_receipt()
        pause, is_down = _SECONDS_BETWEEN_LOOKS, False
        while True:
            try:
                tracker = self._connect()
                self._tell(False, tracker.place)
                while not self._send_the_rest(tracker):
                    pause, is_down = _SECONDS_BETWEEN_LOOKS, False
                    self._has_ended.wait(pause)
                return True
            except Exception as error:
                if not is_down:
                    self._tell(True, f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")
                if self._has_ended.is_set():
                    return False
            pause, is_down = min(2 * pause, _MOST_SECONDS_BETWEEN_TRIES), True
            self._has_ended.wait(pause)

    def _connect(self) -> RemoteTracker:
        launch = self._launch
        tracker: RemoteTracker = pkgutil.resolve_name(launch.tracker)(RemoteRun(launch.run_name, self._id))
        if tracker.id != self._id:
            # Another store, or one from which the run was deleted, gets all of it.
            self._id, self._sent = tracker.id, 0
            self._write_receipt()
        tracker.start(launch.settings, launch.update)
        return tracker

    def _send_the_rest(self, tracker: RemoteTracker) -> bool:
        """Returns whether that was the end of the run."""
        is_last, before = self._has_ended.is_set(), self._sent
        self._queue.seek(self._sent)
        try:
            while (line := self._queue.readline()).endswith(b"\n"):
                if record := _parsed(line):
                    tracker.log(record["scalars"], record["update"], record["time"])
                self._sent += len(line)
        finally:
            if self._sent > before:
                self._write_receipt()
        if is_last:
            tracker.end(self._status)
        return is_last

    def _read_receipt(self) -> None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._receipt.read_bytes())
            check_format(stored, TRACKER_FORMAT, self._receipt)
            self._id, self._sent = stored["id"], int(stored["sent"])

    def _write_receipt(self) -> None:
        with contextlib.suppress(OSError):
            # Otherwise another run has taken the folder.
            if os.path.samestat(os.fstat(self._queue.fileno()), os.stat(self._launch.queue)):
                receipt = {"format": TRACKER_FORMAT, "id": self._id, "sent": self._sent}
                write_file(self._receipt, json.dumps(receipt).encode())

    def _tell(self, is_trouble: bool, text: str) -> None:
        with contextlib.suppress(OSError):
            print(json.dumps([is_trouble, text]), file=self._news, flush=True)


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


def main() -> None:
    # The libraries print too.
    news = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    launch = Launch(*json.loads(sys.stdin.readline()))
    with open(launch.queue, "r+b") as queue:
        sender = Sender(launch, queue, news)
        threading.Thread(target=sender.await_the_end, daemon=True).start()
        # The sender of a killed launch may still be at work. Some disks have no locks.
        with contextlib.suppress(portalocker.LockException, OSError):
            portalocker.lock(queue, portalocker.LockFlags.EXCLUSIVE)
        # A library's handlers at exit would wait for a tracker that is down.
        os._exit(0 if sender.deliver() else 1)


if __name__ == "__main__":
    main()
