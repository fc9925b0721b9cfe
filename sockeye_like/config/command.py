"""What the settings of all commands have in common."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from sockeye_like.compat.flags import Unsupported
from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, group, option

_PER_WORKER = Change.PER_WORKER
_LEVELS = kinds.choice("DEBUG", "INFO", "WARNING", "ERROR")


def encoding_option() -> Any:
    purpose = "Encoding of the files that are neither UTF-8 nor UTF-16 with a byte order mark. Output is always UTF-8."
    return option("utf-8", kinds.ENCODING, purpose, change=_PER_WORKER)


@dataclass(frozen=True, kw_only=True)
class LogOptions(Options):
    """Logging."""

    quiet: bool = option(False, kinds.SWITCH, "Show no log and no progress on the console.", "-q", change=_PER_WORKER)
    quiet_secondary_workers: bool = option(
        False, kinds.SWITCH, "Show only the primary worker's log on the console.", "-qsw", change=_PER_WORKER
    )
    no_logfile: bool = option(False, kinds.SWITCH, "Write no log files.", change=_PER_WORKER)
    loglevel: str = option("INFO", _LEVELS, "Least severe messages to log.", "--log-level", change=_PER_WORKER)
    loglevel_secondary_workers: str = option(
        "INFO", _LEVELS, "Least severe messages that secondary workers show on the console.", change=_PER_WORKER
    )


@dataclass(frozen=True, kw_only=True)
class CommandSettings(Options):
    """All settings of one command."""

    #: The first lines of --help
    description: ClassVar[str] = ""
    #: Where there are too many, the settings that --help shows unasked: by title, their names with spaces between
    common: ClassVar[Mapping[str, str]] = {}
    unsupported: ClassVar[Mapping[str, Unsupported]] = {}
    #: The one setting, if any, that is typed without its flag
    positional: ClassVar[str] = ""
    #: Settings of shared groups that this task has no use for, and refuses
    excluded: ClassVar[Collection[str]] = ()
    has_workers: ClassVar[bool] = False

    log: LogOptions = group(LogOptions)
    #: What the reader did with the arguments that the user should know: a logging level and a line each
    notices: tuple[tuple[int, str], ...] = field(default=(), compare=False, repr=False)
    #: The packaged presets that the command named
    presets: tuple[str, ...] = field(default=(), compare=False, repr=False)
    #: The files that ``--config`` named
    argument_files: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def extra_notes(self) -> Iterator[str]:
        if not self.has_workers:
            yield from self.without_effect("in one process", "quiet_secondary_workers", "loglevel_secondary_workers")
