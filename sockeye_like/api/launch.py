"""Starting workers from Python, through the launcher behind torchrun."""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from sockeye_like.core.errors import Interrupted, RunFailed, UserError
from sockeye_like.process.lifecycle import environment, stop_signals
from sockeye_like.storage.files import write_file

Result = TypeVar("Result")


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
    errors = Path(tempfile.mkdtemp(prefix="sockeye-like-"))
    try:
        # The launcher sets this variable for itself, and would leave it set.
        with environment("TORCHELASTIC_SIGNALS_TO_HANDLE="):
            result: Result = elastic_launch(config, _call)(errors, function, *arguments)[0]
    except SignalException as stop:
        raise Interrupted(stop.sigval, "The same call resumes from the last save.") from None
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if (stored := errors / str(rank)).exists():
            raise pickle.loads(stored.read_bytes()) from error
        if isinstance(failure.message, dict):
            raise RunFailed(f"Worker {rank} failed: {failure.message['message']}") from error
        raise RunFailed(f"Worker {rank} has ended with status {failure.exitcode}.") from error
    finally:
        shutil.rmtree(errors, ignore_errors=True)
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return result


def _call(errors: Path, function: Callable[..., Result], *arguments: Any) -> Result:
    """The launcher hands a worker's exception over only as text, so ours are also left in the folder `errors`."""
    try:
        return function(*arguments)
    except (UserError, RunFailed) as error:
        plain = UserError(str(error)) if isinstance(error, UserError) else RunFailed(str(error))
        with contextlib.suppress(OSError):
            write_file(errors / os.environ["RANK"], pickle.dumps(plain))
        raise
