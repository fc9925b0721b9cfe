import sys

import pytest
import torch

from sockeye_like import UserError
from test.faults import nan_gradients
from test.runs import assert_same_run
from test.training.apex_stand_in import Amp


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
    assert amp.calls == ["initialize O2", "trace", *gradient, "step", *gradient, "skipped step", *gradient, "step"]
    assert "Update 2 overflowed and is skipped; the loss scale is 512" in run.log and f"traced with {tracer}" in run.log


def test_a_resume_restores_the_masters_and_the_scale(tracer, run, fresh_amp):
    resumed = run.beside("resumed")
    with nan_gradients(lambda update: update == 2):
        for one, updates in ((run, 10), (resumed, 7), (resumed, 10)):
            amp = fresh_amp()
            one.train(f"--apex-amp --max-updates {updates} --decode-and-evaluate 2")
    assert amp.calls[:2] == ["initialize O2", "load_state_dict"]
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 512
    assert_same_run(run, resumed)
    weight = run.weights()["output.weight"]
    assert weight.dtype == torch.float32 and not torch.equal(weight, weight.half().float())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "Apex is not installed"),
        ({"__init__.py": "", "optimizers.py": ""}, "has no apex.amp, which NVIDIA removed"),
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
    monkeypatch.setattr("sockeye_like.data.lines._open", lambda *_: pytest.fail("data was read"))
    try:
        with pytest.raises(UserError, match=f"{message}.*--amp --amp-level O2"):
            run.train("--apex-amp")
    finally:
        for name in ("apex", "apex.amp"):
            sys.modules.pop(name, None)
    assert not run.folder.exists()
