"""Deferring stop signals until the run can be saved, and breaking off work that would make that take too long."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any

from sockeye_like.core.errors import Interrupted
from sockeye_like.process.lifecycle import stop_signals

#: With this the watchdog gets the main thread's attention. By default it is ignored, so a late one does no harm.
_NUDGE = signal.SIGURG

#: The handlers that a listening run has replaced
_replaced: dict[int, Any] = {}


class Cancelled(BaseException):
    """Cuts validation short on all workers. It is no Exception, so it is not taken for a failure of the decoder."""


class Abandoned(BaseException):
    """Breaks off one worker's work at any point. After that the workers are out of step, and cannot communicate."""


class StopSignal:
    """What the training thread and the watchdog's thread know of each other. Only its methods set its flags."""

    def __init__(self) -> None:
        #: The signal that this worker has received or heard of, or 0
        self.number = 0
        #: False while the weights, the optimizer and the counters do not belong together, and so must not be saved
        self.is_consistent = True
        self.is_saving = False
        #: Whether a resume would lose nothing
        self.is_saved = False
        self._had_ctrl_c = False
        self._can_nudge = self._is_overdue = self._is_interruptible = self._has_interrupted = False
        #: Python runs a handler only once the main thread is back from C code, but it writes to this at once.
        self._wakeup: socket.socket | None = None
        self._callers_wakeup = -1
        self._numbers: list[int] = []

    def cancel_if_received(self) -> None:
        if self.number:
            raise Cancelled

    @contextlib.contextmanager
    def accepting_interrupts(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            # Python lets only the main thread handle signals.
            if threading.current_thread() is threading.main_thread():
                undo.callback(signal.signal, _NUDGE, signal.signal(_NUDGE, self._abandon) or signal.SIG_DFL)
                self._can_nudge = True
            yield

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                self._numbers = [signal.SIGINT, *stop_signals()]
                reader, writer = (undo.enter_context(end) for end in socket.socketpair())
                for end in (reader, writer):
                    end.setblocking(False)
                self._wakeup = reader
                self._callers_wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
                undo.callback(signal.set_wakeup_fd, self._callers_wakeup)
                undo.callback(_restore_handlers)
                for number in self._numbers:
                    _replaced[number] = signal.signal(number, self._receive) or signal.SIG_DFL
            yield

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Wraps work of unknown length that changes nothing which is saved. `Abandoned` may be raised anywhere."""
        self._is_interruptible = True
        try:
            yield
        except Exception:
            # The interrupted code may have turned `Abandoned` into another exception, or swallowed it.
            if not self._has_interrupted:
                raise
        finally:
            self._is_interruptible = False
        if self._has_interrupted:
            self._has_interrupted = False
            raise Abandoned

    def begin_change(self) -> None:
        """Nothing is interrupted or saved from here until `end_change`."""
        self._is_interruptible = False
        if self._has_interrupted:
            raise Abandoned
        self.is_consistent = self.is_saved = False

    def end_change(self) -> None:
        self.is_consistent = True

    def note_saved(self) -> None:
        self.is_saved = True

    def hear_of(self, number: int) -> None:
        """The first signal counts, whichever worker has received it."""
        self.number = self.number or number

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        self.is_saving = True
        try:
            yield
        finally:
            self.is_saving = False

    def poll(self) -> None:
        """For the watchdog: learn of a signal even if the main thread is waiting in a collective."""
        with contextlib.suppress(OSError):
            received = self._wakeup.recv(256) if self._wakeup else b""
            self.hear_of(next((number for number in received if number in self._numbers), 0))
            # An event loop learns of its own signals in the same way.
            others = bytes(number for number in received if number not in (*self._numbers, _NUDGE))
            if others and self._callers_wakeup >= 0:
                os.write(self._callers_wakeup, others)

    def interrupt(self) -> None:
        """For the watchdog: raise `Abandoned` in the training thread, if that is safe now."""
        self._is_overdue = True
        if self._can_nudge and self._is_interruptible:
            signal.pthread_kill(threading.main_thread().ident or 0, _NUDGE)

    def _abandon(self, *_: object) -> None:
        if self._is_overdue and self._is_interruptible:
            self._is_interruptible, self._has_interrupted = False, True
            raise Abandoned

    def _receive(self, number: int, _: object) -> None:
        # A scheduler and torchrun may both send the others, so only a second Ctrl-C means "now".
        if number == signal.SIGINT and self._had_ctrl_c:
            raise Interrupted(number, "The same command resumes from the last save.")
        self._had_ctrl_c |= number == signal.SIGINT
        self.hear_of(number)


def _restore_handlers() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


def _stop_listening_in_child() -> None:
    """Otherwise a process that a hook forks would ignore ``terminate()``, and pass it on to the run as a stop."""
    if _replaced:
        signal.set_wakeup_fd(-1)
        for number in list(_replaced):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        _replaced.clear()


os.register_at_fork(after_in_child=_stop_listening_in_child)
