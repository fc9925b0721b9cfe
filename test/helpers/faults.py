"""Mishaps to arrange for a run. Each is a context, which may be entered in a child process."""

import contextlib
import os
import signal
import threading
from unittest import mock

import torch

from sockeye_like.nn.transformer import EncoderLayer
from sockeye_like.tasks.text.task import TranslationTask
from sockeye_like.training.run_state import RunState
from sockeye_like.training.supervision import heartbeat, watchdog


@contextlib.contextmanager
def after_update(update, action):
    advance = RunState.advance

    def patched(self):
        result = advance(self)
        if update in (None, self.progress.updates):
            action()
        return result

    with mock.patch.object(RunState, "advance", patched):
        yield


def signalled_after(update, number=signal.SIGTERM):
    return after_update(update, lambda: os.kill(os.getpid(), number))


def hang(*_):
    threading.Event().wait()


@contextlib.contextmanager
def impatient_watchdog(exit_after=100):
    waits = {"INTERRUPT_AFTER": 0.3, "DISCONNECT_AFTER": 0.6, "EXIT_AFTER": exit_after}
    with mock.patch.multiple(watchdog, **waits), mock.patch.object(heartbeat, "LONGEST_INTERVAL", 0.1):
        yield


@contextlib.contextmanager
def nan_gradients(when):
    """`when` is asked with the number of each update. The loss itself stays finite."""
    advance, loss, current = RunState.advance, TranslationTask.loss, [0]

    def counted(self):
        current[0] = self.progress.updates + 1
        return advance(self)

    def poisoned(self, outputs, batch):
        if outputs[0].requires_grad and current[0] and when(current[0]):
            outputs[0].register_hook(lambda gradient: gradient * float("nan"))
        return loss(self, outputs, batch)

    with mock.patch.object(RunState, "advance", counted), mock.patch.object(TranslationTask, "loss", poisoned):
        yield


@contextlib.contextmanager
def short_of_memory(when, place="forward", layer=EncoderLayer):
    """An eager model's layer runs out of memory in training, wherever `when(update, rows)` says so."""
    advance, forward, current = RunState.advance, layer.forward, [0]

    def counted(self):
        current[0] = self.progress.updates + 1
        return advance(self)

    def starve(*_):
        torch.empty(2**60, dtype=torch.uint8)

    def starving(self, states, *rest, **named):
        outputs = forward(self, states, *rest, **named)
        if self.training and when(current[0], len(states)):
            starve() if place == "forward" else outputs.register_hook(starve)
        return outputs

    with mock.patch.object(RunState, "advance", counted), mock.patch.object(layer, "forward", starving):
        yield
