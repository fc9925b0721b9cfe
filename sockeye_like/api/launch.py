"""Starting workers from Python, through the launcher behind torchrun."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from sockeye_like.core.errors import Interrupted, RunFailed, UserError, is_callbacks, pickled_error, unpickled_error
from sockeye_like.process.lifecycle import environment, stop_signals

Result = TypeVar("Result")

#: The launcher reads a pipe only once the worker has ended, so a message must fit into its buffer.
_MOST_BYTES_IN_A_PIPE = 16_000


def launch(function: Callable[..., Result], workers: int, *arguments: Any) -> Result:
    """Call ``function(*arguments)`` in each of so many new processes on this machine, and return the primary's result.

    A script must call this under ``if __name__ == "__main__":``. A function that a new process cannot import, such as
    a notebook's, is sent as a copy together with all that it uses.
    """
    if not isinstance(workers, int) or workers < 1:
        raise UserError(f"launch needs at least 1 worker, not {workers!r}.")
    if _can_be_imported(function, arguments):
        return _launch(function, workers, *arguments)
    import cloudpickle

    try:
        call = cloudpickle.dumps((function, arguments))
    except (pickle.PickleError, TypeError, RuntimeError) as error:
        raise UserError(
            f"The function uses something that cannot be sent to a new process: {error}. Create it inside the function."
        ) from error
    with _without_a_false_script():
        result: Result = pickle.loads(_launch(_call_copy, workers, call))
    return result


def _can_be_imported(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bool:
    """New processes run the main script or module again. A notebook and ``python -c`` have none."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        # New processes do not run a package's __main__.py.
        has_main = not (spec.name.endswith("__main__") and getattr(function, "__module__", "") == "__main__")
    else:
        has_main = os.path.isfile(getattr(main, "__file__", ""))
    is_nested = any("<" in getattr(part, "__qualname__", "") for part in (function, *arguments))
    return has_main and not is_nested


@contextlib.contextmanager
def _without_a_false_script() -> Iterator[None]:
    """Code from standard input has the file name ``<stdin>``, which new processes would try to run."""
    main = vars(sys.modules["__main__"])
    with contextlib.ExitStack() as undo:
        if "__file__" in main and not os.path.isfile(main["__file__"]):
            undo.callback(main.update, __file__=main.pop("__file__"))
        yield


def _call_copy(call: bytes) -> bytes:
    import cloudpickle

    # A DataLoader's processes can have a copied dataset class only by forking, the default before Python 3.14.
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else None, force=True)
    function, arguments = pickle.loads(call)
    result = function(*arguments)
    return bytes(cloudpickle.dumps(result if os.environ["RANK"] == "0" else None))


def _launch(function: Callable[..., Result], workers: int, *arguments: Any) -> Result:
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
    readers, writers = zip(*(multiprocessing.Pipe(duplex=False) for _ in range(workers)), strict=True)
    try:
        # The launcher sets this variable for itself, and would leave it set.
        with environment("TORCHELASTIC_SIGNALS_TO_HANDLE="):
            result: Result = elastic_launch(config, _call)(writers, function, *arguments)[0]
    except SignalException as stop:
        raise Interrupted(stop.sigval, "The same call resumes from the last save.") from None
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if readers[rank].poll():
            raise unpickled_error(readers[rank].recv_bytes()) from error
        if isinstance(failure.message, dict):
            raise RunFailed(f"Worker {rank} failed: {failure.message['message']}") from error
        raise RunFailed(f"Worker {rank} has ended with status {failure.exitcode}.") from error
    finally:
        for end in (*readers, *writers):
            end.close()
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return result


def _call(pipes: Sequence[Connection], function: Callable[..., Result], *arguments: Any) -> Result:
    """The launcher hands a worker's exception over only as text, so ours and a callback's go through its pipe too."""
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        content = None
        if is_callbacks(error):
            content = pickled_error(error)
        elif isinstance(error, UserError | RunFailed):
            content = pickled_error((UserError if isinstance(error, UserError) else RunFailed)(str(error)))
        if content and len(content) <= _MOST_BYTES_IN_A_PIPE:
            pipes[int(os.environ["RANK"])].send_bytes(content)
        raise
