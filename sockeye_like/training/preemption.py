"""How the training loop ends early: it saves and exits on a signal, and saves what it can when a worker is lost."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor, nn

from sockeye_like.core.errors import Interrupted, OutOfMemory
from sockeye_like.core.protocols import BatchLoader
from sockeye_like.device.torch_compat import copy_each
from sockeye_like.training.checkpointer import Checkpointer
from sockeye_like.training.distributed.workers import Workers, is_lost_contact
from sockeye_like.training.run_state import RunState
from sockeye_like.training.sizing import ExampleTooLarge
from sockeye_like.training.supervision.signals import Abandoned, Cancelled
from sockeye_like.training.supervision.watchdog import Watchdog

logger = logging.getLogger(__name__)


class Preemption:
    """The loop says what kind of work it is in, and this decides when that may be broken off and what can be saved."""

    def __init__(
        self,
        model: nn.Module,
        run: RunState,
        checkpointer: Checkpointer,
        workers: Workers,
        watchdog: Watchdog,
        overwrites_output: bool,
    ) -> None:
        self._run, self._checkpointer, self._workers, self._watchdog = run, checkpointer, workers, watchdog
        self._signal = watchdog.stop
        self._command = "the same command without --overwrite-output" if overwrites_output else "the same command"
        self._rewind = _Rewind(model, run.batch_loader)
        self._is_in_update = False
        watchdog.can_save_alone = run.step.parallelism.is_replicated
        run.step.before_optimizer_step = self._signal.begin_change
        run.step.before_retry = self._rewind.restore_buffers

    @contextlib.contextmanager
    def guarding(self) -> Iterator[contextlib.ExitStack]:
        """Wraps the whole loop. What is put on the stack is closed only after an emergency save."""
        with self._signal.listening(), self._checkpointer.finishing_background(), contextlib.ExitStack() as cleanup:
            try:
                yield cleanup
            except (Abandoned, Exception) as error:
                self._save_alone_if_possible(error)
                raise

    def requested(self) -> int:
        """The stop signal that any worker has received, or 0. It is a collective."""
        with self._run.step.clock.phase("waiting"):
            return int(self._workers.gather_numbers([self._signal.number]).max())

    def exit_if_requested(self) -> None:
        if number := self.requested():
            self._save_and_exit(number)

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        """Wraps work of unknown length that changes nothing which is saved."""
        return self._signal.interruptible()

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Wraps an update. Up to its optimizer step it can be broken off, and is then undone."""
        self._rewind.mark()
        self._is_in_update = True
        try:
            with self._signal.interruptible():
                yield
        except ExampleTooLarge:
            self._rewind.go_back()
            self._checkpointer.save_state()
            raise
        self._is_in_update = False
        self._signal.end_change()

    @contextlib.contextmanager
    def uninterruptible(self) -> Iterator[None]:
        """Wraps a change to the run's state. If it fails halfway, that state is never saved."""
        self._signal.begin_change()
        yield
        self._signal.end_change()

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Wraps the work after the last checkpoint. The model may hold other weights, so nothing is saved any more."""
        self._signal.note_saved()
        try:
            with self._signal.interruptible():
                yield
        except Cancelled:
            self._save_and_exit(self.requested())

    def _save_and_exit(self, signal_number: int) -> NoReturn:
        self._checkpointer.save_state()
        raise Interrupted(signal_number, self.how_to_resume())

    def _save_alone_if_possible(self, error: BaseException) -> None:
        """The workers are out of step, so rank zero saves alone. Returns if it cannot, or after other errors."""
        stop = self._signal
        if not self._workers.is_rank_zero:
            return
        if isinstance(error, OutOfMemory):
            if stop.is_consistent and self._watchdog.can_save_alone:
                self._save_alone()
            return
        if not (isinstance(error, Abandoned) or is_lost_contact(error)):
            # A signal to the whole process group may have ended a loader process that was only just starting.
            if not (stop.number and self._is_in_update and stop.is_consistent):
                return
            logger.warning("The update failed after the stop signal, and is undone: %r", error)
        if stop.is_saved or (stop.is_consistent and self._watchdog.can_save_alone):
            self._watchdog.note_cause(error)
            self._save_alone()
            raise self._watchdog.explain(self.how_to_resume()) from None

    def _save_alone(self) -> None:
        self._workers.carry_on_alone()
        if self._is_in_update:
            self._rewind.go_back()
        self._checkpointer.save_state()

    def how_to_resume(self) -> str:
        return f"The run is saved at update {self._run.progress.updates}. To resume, run {self._command}."


class _Rewind:
    """Undoes an update that was broken off before its optimizer step, so that the run can still be saved.

    Up to that step, all that changes is the batch loader's position and the model's buffers, such as batch norm's.
    """

    def __init__(self, model: nn.Module, batch_loader: BatchLoader) -> None:
        self._batch_loader = batch_loader
        stored = model.state_dict().keys()
        places = (name.rpartition(".") for name, _ in model.named_buffers() if name in stored)
        self._places = [(model.get_submodule(path), name) for path, _, name in places]
        self._position = batch_loader.state_dict()
        self._values: list[Tensor] = []

    @torch.no_grad()
    def mark(self) -> None:
        self._position = self._batch_loader.state_dict()
        buffers = [getattr(module, name) for module, name in self._places]
        if [(buffer.shape, buffer.dtype) for buffer in buffers] != [
            (buffer.shape, buffer.dtype) for buffer in self._values
        ]:
            self._values = [torch.empty_like(buffer) for buffer in buffers]
        if buffers:
            copy_each(self._values, buffers)

    def go_back(self) -> None:
        self._batch_loader.load_state_dict(self._position)
        self.restore_buffers()

    def restore_buffers(self) -> None:
        for (module, name), values in zip(self._places, self._values, strict=True):
            if (buffer := getattr(module, name)).shape == values.shape:
                buffer.data.copy_(values)
            else:
                setattr(module, name, values)
