"""What every command does before its own work: read the flags, guard the outputs, and open the log."""

import importlib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from sockeye_like.cli import Invocation
from sockeye_like.compat.flags import refuse_command
from sockeye_like.config.command import CommandSettings
from sockeye_like.config.reading import read_settings
from sockeye_like.process.lifecycle import environment, keep_freed_memory, run_command
from sockeye_like.process.logs import Logs
from sockeye_like.process.torchrun import is_run_by_all_workers
from sockeye_like.storage.outputs import OutputGuard


@dataclass(frozen=True)
class Command:
    """A command's ``main``. It imports ``cli.NAME`` only once the flags are checked, and calls the ``run`` there."""

    name: str
    #: The class of its settings, or a class for each value of ``--task``
    settings: type[CommandSettings] | Mapping[str, type[CommandSettings]]
    #: Whether torchrun's workers can share its input
    can_share: bool = False
    #: The files of a model that it is meant to replace
    replaces: Collection[str] = ()

    def __call__(self, words: Sequence[str] | None = None) -> NoReturn:
        run_command(self.run, words)

    def run(self, words: Sequence[str]) -> None:
        """Unlike a call, this raises its errors and does not end the process."""
        settings = read_settings(self.settings, self.name, words)
        guard = OutputGuard(settings, replaces=self.replaces)
        # Only the commands that run a model have a device.
        if device := getattr(settings, "device", None):
            keep_freed_memory()
        with environment(device.env if device else None):
            is_shared = self.can_share and is_run_by_all_workers(words)
            with Logs(settings, int(os.environ["RANK"]) if is_shared else 0, has_separate_input=True) as logs:
                module = importlib.import_module(f"sockeye_like.cli.{self.name}")
                module.run(settings, Invocation(guard, logs, is_shared))


@dataclass(frozen=True)
class RefusedCommand:
    """The ``main`` of one of Sockeye's commands, which only says that it is not supported."""

    name: str

    def __call__(self, words: Sequence[str] | None = None) -> NoReturn:
        run_command(lambda _: refuse_command(self.name), words)
