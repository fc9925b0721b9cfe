"""Settings for where a command runs."""

from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, not_using, option


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    """Device."""

    use_cpu: bool = option(False, kinds.SWITCH, "Use the CPU even where there is a GPU.", change=Change.PER_WORKER)
    device_id: int = option(
        0, kinds.integer(0), "Which GPU to use; under torchrun, that of this machine's first worker.",
        change=Change.PER_WORKER, requires=not_using("use_cpu"),
    )  # fmt: skip
    tf32: bool = option(
        True, kinds.SWITCH, "Allow TensorFloat-32 matrix products on a GPU.",
        change=Change.ON_RESUME, requires=not_using("use_cpu"),
    )  # fmt: skip
    threads: int | None = option(
        None,
        kinds.integer(1),
        "CPU threads of each process. By default the workers share the cores.",
        change=Change.PER_WORKER,
    )
    env: str | None = option(
        None, kinds.ASSIGNMENTS, "Environment variables to set before torch is imported.", change=Change.PER_WORKER
    )
