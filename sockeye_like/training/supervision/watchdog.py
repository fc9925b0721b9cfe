"""A thread that keeps the heartbeat, and sees to it that a run which has to end does end.

The training thread first gets a few seconds to stop by itself. Then it is interrupted, then its collectives are made
to fail, and as a last resort the process exits.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from torch.distributed import DistBackendError

from sockeye_like.core.errors import Interrupted, RunFailed, UserError
from sockeye_like.process.logs import FILE_ONLY, Logs, worker_logger
from sockeye_like.storage.files import may_write
from sockeye_like.training.distributed.process_group import Group, explaining_join_errors
from sockeye_like.training.distributed.workers import is_lost_contact
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.supervision.heartbeat import Heartbeat, Verdict, beat_interval
from sockeye_like.training.supervision.signals import Abandoned, StopSignal

#: Seconds from a signal, or from another worker's end, to each step. torchrun kills its workers after 30.
INTERRUPT_AFTER, DISCONNECT_AFTER, EXIT_AFTER = 5.0, 7.0, 20.0
_SECONDS_FOR_A_VERDICT = 3.0
_SECONDS_TO_LOG = 5.0
_RESUME = "The same command resumes from the last save."


class Watchdog:
    def __init__(self, group: Group, settings: TrainerSettings, logs: Logs) -> None:
        self.stop = StopSignal()
        #: Rank zero's log, if there is one, for when rank zero cannot write the verdict there itself
        self.rank_zero_log: Path | None = None
        #: Whether rank zero needs no other worker to save. If it does, a signal must let the update end.
        self.can_save_alone = True
        self._group, self._workers, self._settings, self._logs = group, group.workers, settings, logs
        self._heartbeat: Heartbeat | None = None
        self._interval = beat_interval(settings.worker_timeout)
        self._lock = threading.Lock()
        self._is_done, self._has_verdict = threading.Event(), threading.Event()
        self._since_signal = self._since_verdict = self._since_saving = 0.0
        self._is_reported = False
        self._backend_error = ""

    @contextlib.contextmanager
    def watching(self) -> Iterator[Self]:
        with contextlib.ExitStack() as stack:
            # Nobody waits for a single process, and its user may be in a debugger. So it is watched only on request.
            if self._workers.control is not None or self._settings.given("worker_timeout"):
                with explaining_join_errors():
                    self._heartbeat = Heartbeat(self._workers, self._settings.worker_timeout, self._group.host)
                stack.callback(self._heartbeat.close)
                self._group.lift_timeouts()
            stack.enter_context(self.stop.accepting_interrupts())
            thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
            thread.start()
            try:
                yield self
            finally:
                self._is_done.set()
                thread.join()

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Logs what ends the run and tells the other workers, before any cleanup that might hang."""
        try:
            try:
                yield
            except BaseException as error:
                if isinstance(error, Abandoned) or is_lost_contact(error):
                    self.note_cause(error)
                    raise self.explain(_RESUME) from None
                raise
        except BaseException as error:
            self._logs.record_ending(error)
            if self._heartbeat:
                with self._lock:
                    self._heartbeat.announce(self._as_verdict(error))
                    self._is_reported = True
            raise

    def note_cause(self, error: BaseException) -> None:
        """Logs a failed collective in its library's words. Call it before any save, which on a GPU may hang."""
        if is_lost_contact(error):
            worker_logger.info("A collective has failed: %s", error, extra=FILE_ONLY)
        if isinstance(error, DistBackendError):
            self._backend_error = str(error).strip()

    def explain(self, advice: str) -> Interrupted | RunFailed:
        """Why this worker's work was interrupted, or its collective has failed."""
        if self._heartbeat and not (self.stop.number and self._workers.is_rank_zero):
            self._has_verdict.wait(_SECONDS_FOR_A_VERDICT)
        verdict = self._heartbeat.verdict if self._heartbeat else None
        if number := verdict.signal if verdict else self.stop.number:
            return Interrupted(number, advice)
        # NCCL also fails for causes of its own, such as a full /dev/shm.
        details = f"\n{self._backend_error}" if self._backend_error else ""
        if not verdict:
            lost = "Lost contact with another worker: it failed or was killed."
            return RunFailed(f"{'A collective has failed.' if details else lost} {advice}{details}")
        self._report(verdict)
        lead = "" if verdict.is_hang else "Lost contact with another worker. "
        return RunFailed(f"{lead}{verdict.text} {advice}{details}")

    def _as_verdict(self, error: BaseException) -> Verdict:
        if isinstance(error, Interrupted):
            return Verdict(str(error), signal=error.signal_number)
        cause = str(error) if isinstance(error, UserError | RunFailed) else f"{type(error).__name__}: {error}"
        return Verdict(f"Worker {self._workers.rank} failed: {cause.rstrip('.')}.")

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._is_done.wait(self._interval):
            # A longer gap means that this process was suspended, and then perhaps the whole job.
            now = time.monotonic()
            seconds, last = min(now - last, 2 * self._interval), now
            self.stop.poll()
            if heartbeat := self._heartbeat:
                with self._lock:
                    heartbeat.beat(seconds, self.stop.number)
                self.stop.hear_of(heartbeat.signal)
                if heartbeat.verdict:
                    self._has_verdict.set()
                    self._enforce_verdict(heartbeat.verdict, heartbeat.is_stuck, seconds)
                    continue
            # The others wait for rank zero, however long its save takes.
            if self.stop.number and self._workers.is_rank_zero and (self.can_save_alone or self.stop.is_saved):
                self._enforce_signal(seconds)

    def _enforce_signal(self, seconds: float) -> None:
        stop = self.stop
        self._since_signal = 0.0 if stop.is_saving else self._since_signal + seconds
        if self._since_signal >= INTERRUPT_AFTER:
            stop.interrupt()
        if self._since_signal >= DISCONNECT_AFTER and stop.is_consistent:
            self._group.disconnect()
        # Ctrl-C in a notebook must not end its kernel.
        if self._since_signal >= EXIT_AFTER and stop.is_saved and (self._heartbeat or stop.number != signal.SIGINT):
            self._exit(128 + stop.number, f"{Interrupted(stop.number)} The run is saved.")

    def _enforce_verdict(self, verdict: Verdict, is_stuck: bool, seconds: float) -> None:
        self._since_verdict += seconds
        self._since_saving = 0.0 if self.stop.is_saving and not is_stuck else self._since_saving + seconds
        if verdict.is_hang or self._since_verdict >= INTERRUPT_AFTER:
            self._report(verdict)
            self.stop.interrupt()
            self._group.disconnect()
        if self._since_saving >= EXIT_AFTER:
            self._exit(128 + verdict.signal if verdict.signal else 1, f"{verdict.text} {_RESUME}")

    def _report(self, verdict: Verdict) -> None:
        with self._lock:
            is_news, self._is_reported = not self._is_reported, True
        if is_news and verdict.stacks:
            _without_hanging(lambda: self._log_stacks(verdict))

    def _log_stacks(self, verdict: Verdict) -> None:
        report, rank = f"{verdict.text}\n{verdict.stacks}", self._workers.rank
        speaks_for_rank_zero = rank == 1 and verdict.is_rank_zero_lost
        worker_logger.error("%s", report, extra=None if not rank or speaks_for_rank_zero else FILE_ONLY)
        if speaks_for_rank_zero and self.rank_zero_log and may_write(self.rank_zero_log):
            with contextlib.suppress(OSError), self.rank_zero_log.open("a", errors="backslashreplace") as log:
                log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} ERROR [worker 1] {report}\n")

    def _exit(self, status: int, message: str) -> None:
        _without_hanging(lambda: worker_logger.error("%s This process does not respond, so it exits.", message))
        os._exit(status)


def _without_hanging(log: Callable[[], None]) -> None:
    """The console or the disk may be the very thing that is stuck."""
    thread = threading.Thread(target=log, daemon=True)
    thread.start()
    thread.join(_SECONDS_TO_LOG)
