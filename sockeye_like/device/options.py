"""Settings for where a command runs."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, option


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    """Device."""

    use_cpu: bool = option(False, kinds.SWITCH, "Use the CPU even where there is a GPU.", change=Change.PER_WORKER)
    device_id: int = option(
        0,
        kinds.integer(0),
        "Which GPU to use; under torchrun, that of this machine's first worker.",
        change=Change.PER_WORKER,
    )
    tf32: bool = option(True, kinds.SWITCH, "Allow TensorFloat-32 matrix products on a GPU.", change=Change.ON_RESUME)
    threads: int | None = option(
        None,
        kinds.integer(1),
        "CPU threads of each process. By default the workers share the cores.",
        change=Change.PER_WORKER,
    )
    env: str | None = option(
        None, kinds.ASSIGNMENTS, "Environment variables to set before torch is imported.", change=Change.PER_WORKER
    )

    def own_notes(self) -> Iterator[str]:
        if self.use_cpu:
            yield from self.without_effect("with --use-cpu", "device_id", "tf32")
