"""Deferring SIGTERM, SIGUSR1 and Ctrl-C until the run can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from sockeye_like.core.errors import Interrupted


class Cancelled(BaseException):
    """Cuts validation short. It is no Exception, so it is not taken for a failure of the decoder."""


class StopSignal:
    def __init__(self) -> None:
        #: The signal that this worker has received, or 0
        self.number = 0
        self._had_ctrl_c = False

    def cancel_if_received(self) -> None:
        if self.number:
            raise Cancelled

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            # Python lets only the main thread handle signals.
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
                    undo.callback(signal.signal, number, signal.signal(number, self._receive) or signal.SIG_DFL)
            yield

    def _receive(self, number: int, _: object) -> None:
        # A scheduler and torchrun may both send the others, so only a second Ctrl-C means "now".
        if number == signal.SIGINT and self._had_ctrl_c:
            raise Interrupted(number, "The same command resumes from the last save.")
        self._had_ctrl_c |= number == signal.SIGINT
        self.number = self.number or number
