"""The work of each command. `command.Command` checks the flags before it imports any of it."""

from typing import NamedTuple

from sockeye_like.process.logs import Logs
from sockeye_like.storage.outputs import OutputGuard


class Invocation(NamedTuple):
    """What a command's ``run`` gets beside its settings."""

    #: It has checked the files that the settings name. A command adds any further inputs before it writes.
    guard: OutputGuard
    logs: Logs
    #: Whether all of torchrun's workers run the command together
    is_shared: bool
