import re
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from sockeye_like import Loss, Trainer, UserError
from test.helpers.fake_apex import FIRST_SCALE, Amp
from test.helpers.faults import nan_gradients
from test.helpers.runs import assert_same_run
from test.helpers.speech import SpeechRun, write_corpus


@pytest.fixture
def fresh_amp(monkeypatch):
    monkeypatch.setattr("sockeye_like.training.precision.apex.require_gpu", lambda _: None)

    def install():
        monkeypatch.setitem(sys.modules, "apex.amp", Amp())
        return sys.modules["apex.amp"]

    return install


def test_the_order_of_calls(tracer, run, fresh_amp, monkeypatch):
    amp = fresh_amp()
    owner, name = (torch.export, "export") if tracer == "torch.export" else (torch.jit, "trace")
    trace, clip = getattr(owner, name), torch.nn.utils.clip_grads_with_norm_

    def noted_clip(parameters, *rest):
        amp.calls.append(f"clip {parameters[0].grad.dtype}")
        clip(parameters, *rest)

    monkeypatch.setattr(owner, name, lambda *given, **named: amp.calls.append("trace") or trace(*given, **named))
    monkeypatch.setattr(torch.nn.utils, "clip_grads_with_norm_", noted_clip)
    with nan_gradients(lambda update: update == 2):
        run.train("--apex-amp --max-updates 3 --update-interval 2 --gradient-clipping-type norm")
    gradient = ["delayed scale_loss", "scale_loss", "clip torch.float32"]
    updates = [*gradient, "step", *gradient, "skipped step", *gradient, "step"]
    assert amp.calls[:2] == ["initialize O2", "trace"] and amp.calls[-len(updates) :] == updates
    # The trials of the largest batch leave no trace in Apex's count of good steps.
    assert set(amp.calls[2 : -len(updates)]) == {"scale_loss", "load_state_dict"}
    assert re.search(r"Update 2\b.*skipped.* 32768\b", run.log)
    assert f"traced with {tracer}" in run.log


@pytest.mark.long
def test_a_resume_restores_the_masters_and_the_scale(tracer, run, fresh_amp):
    resumed = run.beside("resumed")
    with nan_gradients(lambda update: update == 2):
        # An eager run gives the bits of a traced one, and starts sooner.
        for each_run, updates, execution in ((run, 10, "eager"), (resumed, 7, "trace"), (resumed, 10, "trace")):
            amp = fresh_amp()
            each_run.train(f"--apex-amp --max-updates {updates} --decode-and-evaluate 2 --execution {execution}")
    assert amp.calls[:2] == ["initialize O2", "load_state_dict"]
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == FIRST_SCALE / 2
    assert_same_run(run, resumed)
    weight = run.weights()["output.weight"]
    assert weight.dtype == torch.float32 and not torch.equal(weight, weight.half().float())


class Mixed(nn.Module):
    """A frozen layer, a buffer that Apex halves, and a batch norm that it spares."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(3, 4).requires_grad_(False)
        self.trained = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.register_buffer("shift", torch.tensor(1 / 3))
        self.seen = set()

    def forward(self, points):
        self.seen.add((self.training, self.frozen.weight.dtype, self.shift.dtype))
        return self.trained(self.frozen(points) + self.shift)


class MixedTask:
    def __init__(self):
        torch.manual_seed(0)
        self.model = Mixed()

    def inputs(self, batch, training):
        return batch[0]

    def loss(self, outputs, batch):
        return Loss(outputs[0].square().sum() / 100, len(batch[0]))


def test_what_apex_halves_without_a_master_stays_exact(tmp_path, fresh_amp):
    task, data = MixedTask(), TensorDataset(torch.randn(8, 3))
    model, before = task.model, {name: tensor.clone() for name, tensor in task.model.state_dict().items()}
    optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=1 / 3)
    # The second time, the optimizer must be rid of Apex's mark, and still hold the model's parameters.
    for updates in (1, 2):
        fresh_amp()
        settings = {"apex_amp": True, "execution": "eager", "max_updates": updates}
        Trainer(task, data, data, output=tmp_path, batch_size=4, optimizer=optimizer, **settings).fit()
    assert model.seen == {(True, torch.float16, torch.float32), (False, torch.float32, torch.float32)}
    for name in ("frozen.weight", "shift", "trained.0.weight", "trained.1.weight"):
        assert torch.equal(model.state_dict()[name], before[name]) == (not name.startswith("trained")), name
    # In float16 a third is 0.33325.
    assert all(state["sum"].min() >= 1 / 3 for state in optimizer.state.values())


def test_the_running_statistics_of_our_batch_norm_stay_in_float32(tmp_path, fresh_amp):
    run = SpeechRun(write_corpus(tmp_path, 8), tmp_path / "model")
    fresh_amp()
    run.train("--apex-amp --conformer-norm batch --max-updates 2")
    statistics = [tensor for name, tensor in run.weights().items() if name.endswith((".mean", ".variance"))]
    assert len(statistics) == 3 and not any(torch.equal(tensor, tensor.half().float()) for tensor in statistics)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "not installed"),
        ({"__init__.py": "", "optimizers.py": ""}, "apex.amp.*removed"),
        ({"__init__.py": "from pyramid.session import Something"}, "unrelated toolkit"),
        ({"__init__.py": "", "amp.py": "import amp_C"}, "importing apex.amp fails with ModuleNotFoundError"),
        ({"__init__.py": "", "amp.py": ""}, "needs a CUDA GPU"),
    ],
)
def test_refusals_are_told_apart_before_any_data_is_read(run, tmp_path, monkeypatch, files, message):
    for name, content in files.items():
        (tmp_path / "apex").mkdir(exist_ok=True)
        (tmp_path / "apex" / name).write_text(content)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr("sockeye_like.storage.lines._whole_lines", lambda *_: pytest.fail("data was read"))
    try:
        with pytest.raises(UserError, match=f"{message}.*--amp --amp-level O2"):
            run.train("--apex-amp")
    finally:
        for name in ("apex", "apex.amp"):
            sys.modules.pop(name, None)
    assert not run.folder.exists()
