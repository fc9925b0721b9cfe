"""Settings for where a command runs and what it logs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, option

_OWN = Change.PER_WORKER
_LEVELS = kinds.choice("DEBUG", "INFO", "WARNING", "ERROR")


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    """Device."""

    use_cpu: bool = option(False, kinds.SWITCH, "Use the CPU even where there is a GPU.", change=_OWN)
    device_id: int = option(
        0, kinds.integer(0), "Which GPU to use; under torchrun, the first of this machine's workers.", change=_OWN
    )
    tf32: bool = option(True, kinds.SWITCH, "Allow TensorFloat-32 products on a GPU.", change=Change.ON_RESUME)
    threads: int | None = option(
        None, kinds.integer(1), "CPU threads of each process. Unset, the workers share out the cores.", change=_OWN
    )
    env: str | None = option(
        None, kinds.ASSIGNMENTS, "Environment variables to set before torch is imported.", change=_OWN
    )

    def own_notes(self) -> Iterator[str]:
        if self.use_cpu:
            yield from self.without_effect("with --use-cpu", "device_id", "tf32")


@dataclass(frozen=True, kw_only=True)
class LogOptions(Options):
    """Logging."""

    has_workers: ClassVar[bool] = False

    quiet: bool = option(False, kinds.SWITCH, "Show no log and no progress on the console.", "-q", change=_OWN)
    quiet_secondary_workers: bool = option(
        False, kinds.SWITCH, "Show only the primary worker's log on the console.", "-qsw", change=_OWN
    )
    no_logfile: bool = option(False, kinds.SWITCH, "Write no log files.", change=_OWN)
    loglevel: str = option("INFO", _LEVELS, "Least severe messages to log.", "--log-level", change=_OWN)
    loglevel_secondary_workers: str = option(
        "INFO", _LEVELS, "Least severe messages that secondary workers show on the console.", change=_OWN
    )

    def own_notes(self) -> Iterator[str]:
        if not self.has_workers:
            yield from self.without_effect("in one process", "quiet_secondary_workers", "loglevel_secondary_workers")
