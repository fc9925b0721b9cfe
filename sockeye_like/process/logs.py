"""The package's log for the length of one command: the console at once, and a file as soon as there is a place."""

import contextlib
import dataclasses
import logging
import os
import sys
from logging.handlers import BufferingHandler
from pathlib import Path
from types import TracebackType

from tqdm import tqdm

from sockeye_like.config.command import CommandSettings
from sockeye_like.core.errors import Interrupted, RunFailed, UserError, shown_as_text
from sockeye_like.core.version import __version__
from sockeye_like.storage.outputs import OutputGuard, is_regular_file
from sockeye_like.storage.reports import LogFile

#: Logs what concerns one worker alone. Of a secondary worker's log, only this shows on the console by default.
worker_logger = logging.getLogger("sockeye_like.worker")
#: Pass it as ``extra`` to keep a record off the console.
FILE_ONLY = {"file_only": True}

_package_logger = logging.getLogger("sockeye_like")
#: How a log beside an output begins, which tells it from a user's file of that name
_HEADING = b"Log of sockeye_like "


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return shown_as_text(super().format(record))


class _Console(logging.Handler):
    def __init__(self, rank: int, everything: bool) -> None:
        super().__init__()
        self._prefix = f"[worker {rank}] " if rank else ""
        self._everything = everything
        self.setFormatter(_Formatter())

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False) or not (self._everything or record.name == worker_logger.name):
            return
        severity = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        # The terminal may have been closed. The run must still save, and the file still gets the log.
        with contextlib.suppress(OSError):
            tqdm.write(self._prefix + severity + self.format(record), file=sys.stderr)


class Logs:
    """A context that leaves logging as it found it, and writes the exception that ends it to the file.

    It opens with what became of the arguments, and the settings that have no effect.
    """

    def __init__(self, settings: CommandSettings, rank: int = 0, has_separate_input: bool = False) -> None:
        """A secondary worker that `has_separate_input` logs only its warnings, which rank zero cannot know."""
        self._settings, self._options = settings, settings.log
        self._only_warns = bool(rank) and has_separate_input
        if self._only_warns:
            self._options = dataclasses.replace(settings.log, loglevel="WARNING", loglevel_secondary_workers="WARNING")
        self._rank = rank
        self._backlog = BufferingHandler(sys.maxsize)
        self._handlers: list[logging.Handler] = []
        self._recorded: BaseException | None = None

    def __enter__(self) -> "Logs":
        options = self._options
        self._found = _package_logger.level, _package_logger.propagate
        _package_logger.setLevel(logging.DEBUG)
        _package_logger.propagate = False
        self._add(self._backlog, options.loglevel)
        if not (options.quiet or (self._rank and options.quiet_secondary_workers)):
            level = options.loglevel_secondary_workers if self._rank else options.loglevel
            self._add(_Console(self._rank, not self._rank or self._only_warns or level == "DEBUG"), level)
        for severity, notice in self._settings.notices:
            _package_logger.log(severity, "%s", notice)
        for note in self._settings.notes():
            _package_logger.info("%s", note)
        return self

    def write_to(self, path: Path | None) -> None:
        """Append the log so far, and all that follows, to `path`. With None there will be no file."""
        if path and not self._options.no_logfile:
            file = LogFile(path)
            file.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
            for record in list(self._backlog.buffer):
                file.handle(record)
            self._add(file, self._options.loglevel)
        else:
            self._add(logging.NullHandler(), self._options.loglevel)
        _package_logger.removeHandler(self._backlog)

    def write_beside(self, output: str | None, guard: OutputGuard) -> None:
        """Log to ``OUTPUT.log``, unless another file has that name."""
        path = Path(f"{output}.log") if is_regular_file(output) and not self._options.no_logfile else None
        if path and (guard.is_input(path) or not _claim_as_log(path)):
            if not self._rank:
                _package_logger.warning("%s is left as it is, so this command writes no log file.", path)
            path = None
        self.write_to(path)

    def record_ending(self, error: BaseException | None) -> None:
        """Leaving the context does this too, but only after all cleanup."""
        if error is self._recorded:
            return
        self._recorded = error
        if isinstance(error, Interrupted):
            _package_logger.warning("%s", error, extra=FILE_ONLY)
        elif isinstance(error, Exception):
            explained = isinstance(error, UserError) or (isinstance(error, RunFailed) and not error.__cause__)
            _package_logger.error("%s", error, exc_info=None if explained else error, extra=FILE_ONLY)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.record_ending(error)
        for handler in self._handlers:
            _package_logger.removeHandler(handler)
            handler.close()
        _package_logger.setLevel(self._found[0])
        _package_logger.propagate = self._found[1]

    def _add(self, handler: logging.Handler, level: str) -> None:
        handler.setLevel(level)
        self._handlers.append(handler)
        _package_logger.addHandler(handler)


def _claim_as_log(path: Path) -> bool:
    """Gives a new or empty file our heading. Returns whether the file has it."""
    if os.path.lexists(path) and not path.is_file():
        return False
    try:
        with path.open("a+b") as file:
            if not file.tell():
                file.write(_HEADING + f"{__version__}\n".encode())
            file.seek(0)
            return file.read(len(_HEADING)) == _HEADING
    except OSError:
        # On a full disk the log is held back, and the work goes on.
        return not path.exists() or not path.stat().st_size
