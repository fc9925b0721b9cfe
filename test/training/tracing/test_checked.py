"""A user's model trains to the weights of eager execution, whether or not it can be traced."""

import random
import re
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from sockeye_like import Loss, Trainer, UserError
from sockeye_like.training.tracing.execution import executable
from test.helpers.custom_models import POINTS, assert_same_state, fit
from test.helpers.tracing import use_tracer

_ELSEWHERE = {}


@pytest.fixture(autouse=True)
def generators_elsewhere():
    """Not made on import, since conftest.py hides such objects from the search for generators."""
    _ELSEWHERE.update(python=random.Random(0), numpy=np.random.default_rng(0))


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(3, 3), nn.Linear(3, 1), function
        self.calls, self.scale, self.seen = 0, 1.0, []
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, points):
        return self.last(self.function(self, points))


def rarely_skipped(draw):
    """No comparison of a few passes would meet the skip."""
    return lambda model, points: points if draw() < 1e-9 else model.first(points)


def with_side_effect(effect):
    def function(model, points):
        states = model.first(points)
        effect(model, states)
        return states

    return function


def without_gradient(model, points):
    with torch.no_grad():
        return model.first(points)


UNFAITHFUL = {
    "random": (rarely_skipped(random.random), "draws random numbers"),
    "NumPy": (rarely_skipped(np.random.rand), "draws random numbers"),
    "a Random": (rarely_skipped(lambda: _ELSEWHERE["python"].random()), "draws random numbers"),
    "a Generator": (rarely_skipped(lambda: _ELSEWHERE["numpy"].random()), "draws random numbers"),
    "torch.rand": (rarely_skipped(lambda: torch.rand(())), ""),
    "torch.rand as a number": (rarely_skipped(lambda: torch.rand(1).item()), ""),
    "fresh entropy": (lambda model, points: model.first(points) * np.random.default_rng().random(), "differ"),
    "a counter": (with_side_effect(lambda model, _: setattr(model, "calls", model.calls + 1)), "Custom.calls"),
    "a loss on the side": (with_side_effect(lambda model, states: setattr(model, "kl", states.sum())), "Custom.kl"),
    "a list": (with_side_effect(lambda model, states: model.seen.append(states)), "Custom.seen"),
    "a new buffer": (with_side_effect(lambda model, _: setattr(model, "mean", model.mean + 1)), "Custom.mean"),
    "a gradient hook": (with_side_effect(lambda _, states: states.register_hook(torch.neg)), ""),
}


@pytest.mark.long
@pytest.mark.parametrize("case", UNFAITHFUL)
def test_what_a_trace_would_lose_runs_eagerly_unless_the_trace_is_required(tracer, case, caplog):
    function, reason = UNFAITHFUL[case]
    with caplog.at_level("INFO", "sockeye_like"):
        assert executable(Custom(function), "trace", (POINTS,), required=False, checked=True).description == "eager"
    assert re.search(f"eager.*{reason}", caplog.text)
    with pytest.raises(UserError, match=f"cannot be traced.*{reason}"):
        executable(Custom(function), "trace", (POINTS,), required=True, checked=True)


def test_the_reason_names_the_line_that_branches(monkeypatch):
    use_tracer(monkeypatch, "torch.jit.trace")
    with pytest.raises(UserError, match=r"tensor to a Python boolean.*test_checked.py, line \d+"):
        executable(Custom(UNFAITHFUL["torch.rand"][0]), "trace", (POINTS,), required=True, checked=True)


def test_a_block_without_gradients_stays_so(tracer, tmp_path):
    models = [
        fit(lambda: Custom(without_gradient), tmp_path / str(len(settings)), **settings)
        for settings in ({}, {"execution": "eager"})
    ]
    assert_same_state(*models)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_users_hook_rules_a_trace_out_and_weight_norm_does_not(monkeypatch):
    use_tracer(monkeypatch, "torch.jit.trace")
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 3)), nn.LSTM(3, 3))
    assert executable(model, "trace", (POINTS,), required=True, checked=True).is_trace
    model[1].register_forward_hook(lambda *_: None)
    with pytest.raises(UserError, match="hooks of its LSTM"):
        executable(model, "trace", (POINTS,), required=True, checked=True)


@pytest.mark.parametrize("scales", [(1.0, 2.0, 3.0), torch.arange(3.0).unbind()], ids=["number", "tensor"])
def test_a_setting_that_changes_later_is_followed(tracer, scales, caplog):
    model = Custom(lambda model, points: model.first(points) * model.scale)
    model.scale = scales[0]
    trace = executable(model, "trace", (POINTS,), required=True, checked=True).module
    with caplog.at_level("INFO", "sockeye_like"):
        for model.scale in scales:
            assert torch.equal(trace(POINTS), model(POINTS))
    assert caplog.text.count("Custom.scale") == 1


class Named(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.layer, self.wrap = nn.Linear(3, 1), wrap

    def forward(self, *, points, shifts, negate=False, mask=None):
        values = self.layer(points - shifts["by"][0])
        return self.wrap(logits=-values if negate else values, loss=None)


class NamedTask:
    def __init__(self, wrap, vary):
        torch.manual_seed(0)
        self.model, self.vary = Named(wrap), vary

    def inputs(self, batch, training):
        inputs = {"points": batch["x"], "shifts": {"by": [batch["x"]]}, "negate": False, "mask": None}
        if self.vary and batch["x"].sum() < 0:
            return dict(reversed((inputs | {"shifts": {"by": [batch["x"] / 2]}}).items()))
        return inputs | {"negate": self.vary and bool(batch["y"].max() > 2)}

    def loss(self, outputs, batch):
        assert type(outputs) is self.model.wrap
        logits = outputs["logits"] if isinstance(outputs, dict) else outputs.logits
        return Loss((logits[:, 0].float() - batch["y"]).square().sum(), len(logits))


@dataclass
class Plain:
    logits: torch.Tensor
    loss: None


def model_output():
    return pytest.importorskip("transformers.modeling_outputs").SequenceClassifierOutput


def fit_named(wrap, folder, vary=False, **settings):
    task, data = NamedTask(wrap, vary), [{"x": point, "y": point.sum()} for point in POINTS]
    Trainer(task, data, data, output=folder, batch_size=4, max_updates=5, initial_learning_rate=0.1, **settings).fit()
    return task.model


@pytest.mark.parametrize("kind", [lambda: dict, lambda: namedtuple("Out", "logits loss"), model_output])
def test_dictionaries_and_their_like_go_in_and_out_of_a_trace(tracer, kind, tmp_path):
    wrap, settings = kind(), {"amp": True, "amp_dtype": "bfloat16", "amp_level": "O2"}
    traced, eager = (
        fit_named(wrap, tmp_path / execution, execution=execution, **settings) for execution in ("trace", "eager")
    )
    assert_same_state(traced, eager)
    assert "eagerly" not in (tmp_path / "trace" / "log").read_text()


@pytest.mark.parametrize(("wrap", "line"), [(dict, "inputs.*changed"), (Plain, r"returns.*\bPlain\b")])
def test_other_keys_plain_values_and_objects_go_through_the_model_itself(wrap, line, tmp_path):
    assert_same_state(fit_named(wrap, tmp_path / "a", True), fit_named(wrap, tmp_path / "b", True, execution="eager"))
    assert len(re.findall(line, (tmp_path / "a" / "log").read_text())) == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_is_traced(tmp_path):
    traced, eager = (
        fit(lambda: nn.utils.weight_norm(nn.Linear(3, 1)), tmp_path / name, execution=name)
        for name in ("trace", "eager")
    )
    assert_same_state(traced, eager)
    assert "eagerly" not in (tmp_path / "trace" / "log").read_text()
