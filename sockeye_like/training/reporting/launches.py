"""``launches.jsonl``: a line for each launch of a run, with its command, its machines and what it achieved.

The line is written when the launch begins and again at each save, so that a kill leaves a true one.
"""

import contextlib
import json
import logging
import math
import os
import platform
import shlex
import socket
import sys
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil
import torch

from sockeye_like.config.options import Source, flat_values
from sockeye_like.config.secrets import masked_words
from sockeye_like.core.errors import UserError
from sockeye_like.core.version import __version__
from sockeye_like.device import cuda
from sockeye_like.process.torchrun import torchrun_command
from sockeye_like.storage.files import FolderLost, write_file
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.options import TrainerSettings

logger = logging.getLogger(__name__)

LAUNCHES_NAME = "launches.jsonl"

_FORMAT = 1
_LIBRARIES = ("torch", "numpy", "sentencepiece", "sacrebleu", "transformers", "peft")


def describe_launch(settings: TrainerSettings, words: Sequence[str] | None, workers: Workers) -> dict[str, Any]:
    """Every worker calls this. `words` are the arguments of train, if it was given words."""
    machines: dict[str, dict[str, Any]] = {}
    for machine, device in workers.gather((_machine(), cuda.device_name(workers.device))):
        machines.setdefault(machine["host"], machine | {"devices": []})["devices"].append(device)
    torchrun = torchrun_command()
    return {
        "command": _command_line(sys.orig_argv),
        "torchrun": torchrun and _command_line(torchrun),
        "arguments": words and masked_words(words),
        "directory": os.getcwd(),
        # Argument files and presets may change later, and a Python caller has no command that shows its settings.
        "settings": {
            name: str(value) if value == math.inf else value
            for name, value in sorted(flat_values(settings).items())
            if settings.origin(name).source is not Source.DEFAULT
        },
        "workers": workers.count,
        "hardware": list(machines.values()),
    }


class LaunchRecord:
    """Only rank zero has one. Earlier lines are kept as they are, even those that a copy has cut short."""

    def __init__(self, folder: Path, description: dict[str, Any], first_update: int) -> None:
        self._path = folder / LAUNCHES_NAME
        self._earlier = self._path.read_bytes().splitlines() if self._path.exists() else []
        if self._earlier:
            self._earlier[-1] = _closed(self._earlier[-1], first_update)
        progress = {"status": "running", "started": _now(), "ended": None, "first_update": first_update, "updates": 0}
        self._line: dict[str, Any] = {"format": _FORMAT, **progress, **description}
        #: Set it for a failure that leaves the run without an exception, as a callback's does.
        self.has_failed = False
        self._write()

    def saved(self, update: int) -> None:
        """Call it once the training state of that update is committed."""
        self._write(updates=update - self._line["first_update"])

    @contextlib.contextmanager
    def noting_the_end(self) -> Iterator[None]:
        status = "failed"
        try:
            yield
            status = "failed" if self.has_failed else "finished"
        except KeyboardInterrupt:
            status = "interrupted"
            raise
        except UserError:
            status = "failed" if self._line["updates"] else "refused"
            raise
        finally:
            # Whatever has ended the launch matters more than this line.
            try:
                with contextlib.suppress(FolderLost):
                    self._write(status=status, ended=_now())
            except OSError as error:
                logger.warning("%s does not have the end of this launch: %s.", self._path, error.strerror)

    def _write(self, **changes: Any) -> None:
        self._line |= changes | {"versions": _versions()}
        write_file(self._path, b"".join(line + b"\n" for line in (*self._earlier, _encoded(self._line))))


def _closed(line: bytes, update: int) -> bytes:
    """A launch that is still "running" was killed, perhaps between saving `update` and noting that."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        launch = json.loads(line)
        if launch["status"] == "running":
            updates = max(launch["updates"], update - launch["first_update"])
            return _encoded(launch | {"status": "killed", "updates": updates})
    return line


def _encoded(launch: dict[str, Any]) -> bytes:
    # A file name that is not UTF-8 has surrogates, and their escapes are JSON's too.
    return json.dumps(launch, ensure_ascii=False).encode(errors="backslashreplace")


def _command_line(words: Sequence[str]) -> str:
    return shlex.join(masked_words(words))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _versions() -> dict[str, str]:
    """Only the libraries that this launch has imported so far are listed."""
    used = {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in _LIBRARIES}
    versions = {"sockeye_like": __version__, "python": platform.python_version(), **used}
    return {name: version for name, version in versions.items() if version}


def _machine() -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "system": f"{platform.system()} {platform.release()}",
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30, 1),
    }
