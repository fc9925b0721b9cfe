"""What the cases share: training on the second device while each update is recorded."""

import contextlib
import functools
import sys
from collections import Counter
from unittest import mock

import torch

from sockeye_like.training.step import TrainingStep
from test.helpers.fake_apex import Amp
from test.helpers.runs import assert_same_run
from test.second_device import events
from test.second_device.backend import DEVICE

BFLOAT16, FLOAT16 = "--amp --amp-dtype bfloat16", "--amp --amp-dtype float16"
O2 = "--amp-level O2"
#: The loss, its likelihood, the gradient's norm and whether it was finite; in float16 also the loss scale
MOST_WAITS_AT_THE_END = 5
#: Apex reads its overflow flag before the optimizer's step.
WAITS_IN_APEX = Counter({"_local_scalar_dense": 1})


@contextlib.contextmanager
def watched_updates():
    """Gives a list that fills with the recording of each update."""
    update, recordings = TrainingStep.update, []

    def recorded(*args):
        with events.recording() as recording:
            recordings.append(recording)
            return update(*args)

    # At torch's first loss scale, all the updates of so short a run might overflow.
    scaler = functools.partial(torch.amp.GradScaler, init_scale=64.0)
    sys.modules["apex.amp"] = Amp()
    try:
        with mock.patch.object(TrainingStep, "update", recorded), mock.patch.object(torch.amp, "GradScaler", scaler):
            yield recordings
    finally:
        del sys.modules["apex.amp"]


def train_and_resume(run, flags):
    """Checks that a resumed run ends with the bits of an unbroken one, and returns the recordings of that."""
    resumed, flags = run.beside("resumed"), f"--checkpoint-interval 2 {flags}"
    for launch, updates in ((resumed, 2), (resumed, 4), (run, 4)):
        with watched_updates() as recordings:
            launch.train(f"{flags} --max-updates {updates}")
    assert f"device {DEVICE}" in run.log
    assert_same_run(run, resumed)
    halfway, last = run.weights("params.00001"), run.weights()
    assert all(tensor.is_cpu and tensor.isfinite().all() for tensor in last.values())
    assert not all(torch.equal(halfway[name], tensor) for name, tensor in last.items())
    return recordings


def assert_waits(recordings, early=()):
    """`early` counts, by reason, the waits that come before an update's end. The first update may set things up."""
    for recording in recordings[1:]:
        assert Counter(reason for reason, _ in recording.early_waits) == Counter(early), recording.early_waits
        assert 0 < len(recording.waits) - len(recording.early_waits) <= MOST_WAITS_AT_THE_END, recording.waits
