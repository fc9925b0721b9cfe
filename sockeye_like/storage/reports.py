"""Writing the files that only report on a run, such as its log and charts. A full disk must not end it, or drown it."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from sockeye_like.storage.files import check_owned, guard, may_write

#: This logger reaches the console on secondary workers too.
logger = logging.getLogger("sockeye_like.worker")

_MOST_BYTES_HELD = 16 * 2**20

#: For each folder, the reports whose last write failed
_failing: dict[Path, set[str]] = {}


@contextlib.contextmanager
def surviving(report: Path) -> Iterator[None]:
    """Turns a failure to write `report` into a warning. An outage gets one, however many reports it hits."""
    check_owned(report)
    failing = _failing.setdefault(report.parent.absolute(), set())
    try:
        yield
    except OSError as error:
        is_news = not failing
        failing.add(report.name)
        if is_news:
            logger.warning(
                "Could not write %s: %s. The work goes on, and the log and charts catch up once that is fixed. "
                "A checkpoint that cannot be saved ends a run.",
                *(report, error.strerror or error),
            )
    else:
        failing.discard(report.name)


class GrowingFile:
    """What cannot be appended now is held back and appended later, so no record is ever left cut in two."""

    def __init__(self, path: Path, has_own_folder: bool = False) -> None:
        self.path = path.absolute()
        self._has_own_folder = has_own_folder
        self._held = bytearray()

    def append(self, record: bytes) -> None:
        if len(self._held) < _MOST_BYTES_HELD:
            self._held += record
        with surviving(self.path.parent if self._has_own_folder else self.path):
            if self._has_own_folder:
                self.path.parent.mkdir(exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                while self._held:
                    del self._held[: file.write(self._held)]

    def flush(self) -> None:
        """Tries once more to write what is held back. It never raises."""
        if self._held and may_write(self.path):
            self.append(b"")


class LogFile(logging.Handler):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = GrowingFile(path)
        # The log outlasts the claim on its folder, and takes the error that ends a run.
        self._may_write = guard(path)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._may_write():
                self._file.append(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        if self._may_write():
            self._file.flush()
        super().close()
