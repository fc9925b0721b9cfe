"""Starting workers from Python, through the launcher behind torchrun."""

import signal
import threading
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from sockeye_like.core.errors import Interrupted, RunFailed, UserError
from sockeye_like.runtime.process import environment, stop_signals

Result = TypeVar("Result")


def launch(function: Callable[..., Result], workers: int, *arguments: Any) -> Result:
    """Call ``function(*arguments)`` in each of so many new processes on this machine, and return the primary's result.

    The function must stand at the top level of a module, and a script must call this under
    ``if __name__ == "__main__":``.
    """
    if not isinstance(workers, int) or workers < 1:
        raise UserError(f"launch needs at least 1 worker, not {workers!r}.")
    if "<" in getattr(function, "__qualname__", ""):
        raise UserError(f"A new process cannot import {function.__qualname__}. Define it at the top level of a module.")
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    numbers = [signal.SIGINT, *stop_signals()]
    names = ",".join(number.name for number in numbers)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=workers,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        signals_to_handle=names,
    )
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        # The launcher sets this variable for itself, and would leave it set.
        with environment("TORCHELASTIC_SIGNALS_TO_HANDLE="):
            result: Result = elastic_launch(config, function)(*arguments)[0]
    except SignalException as stop:
        raise Interrupted(stop.sigval, "The same call resumes from the last save.") from None
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        raise _as_raised(rank, failure.message, failure.exitcode) from error
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return result


def _as_raised(rank: int, report: Any, status: int) -> Exception:
    """The launcher hands over a worker's exception as its type's name and its text."""
    if not isinstance(report, dict):
        return RunFailed(f"Worker {rank} has ended with status {status}.")
    name, _, text = report["message"].partition(": ")
    if name in ("UserError", "RunFailed"):
        return (UserError if name == "UserError" else RunFailed)(text)
    return RunFailed(f"Worker {rank} failed: {report['message']}")
