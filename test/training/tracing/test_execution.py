import contextlib
import random
import re

import pytest
import torch
from torch import nn

from sockeye_like import UserError
from sockeye_like.nn.fast_paths import swap_for_training
from sockeye_like.train import train
from sockeye_like.training.tracing.execution import Executable, executable
from test.helpers.processes import succeed
from test.helpers.runs import assert_same_run
from test.helpers.tiny_models import SHAPES, tiny_model, tokens
from test.helpers.tracing import DEFAULT_TRACER, trace, under_tracers, use_tracer


def outputs_and_gradients(module, model, inputs, context=contextlib.nullcontext):
    torch.manual_seed(5)
    with context():
        (hidden,) = module(*inputs)
    used = [parameter for name, parameter in model.named_parameters() if not name.startswith("output")]
    return hidden, torch.autograd.grad((hidden * torch.randn_like(hidden)).sum(), used)


def assert_equal_on_other_shapes(traced, model):
    for inputs in [(tokens(1), tokens(1)), (tokens(40, 3, 17), tokens(9, 40, 2)), (tokens(60, 2), tokens(1, 50))]:
        torch.testing.assert_close(*(outputs_and_gradients(module, model, inputs) for module in (traced, model)))


SHAPED = [("default", 0, (5, 5)), *((shape, 0.2, (1,)) for shape in SHAPES)]


@pytest.mark.long
@under_tracers(SHAPED, [case for case in SHAPED[1:] if case[0].startswith(("gated", "ssru", "lstm", "rotary"))])
def test_a_trace_equals_the_eager_model_on_other_shapes(tracer, case):
    shape, attention_dropout, example = case
    # An export takes seconds for each layer. Only recurrent ones have code of their own between the layers.
    depth = {"num_layers": 1} if tracer != DEFAULT_TRACER and shape != "lstm" else {}
    model = tiny_model(**SHAPES[shape], **depth, transformer_dropout_attention=attention_dropout)
    assert_equal_on_other_shapes(trace(model, (tokens(*example), tokens(*example))), model)


@pytest.mark.long
def test_an_example_without_positions_or_given_twice_is_no_harm(monkeypatch):
    use_tracer(monkeypatch, "torch.export")
    model, twice = tiny_model(num_layers=1), tokens(4, 4)
    for example in ((tokens(3), tokens(0)), (twice, twice)):
        assert_equal_on_other_shapes(trace(model, example), model)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_trace_keeps_the_fast_paths_of_a_cpu(tracer, monkeypatch):
    monkeypatch.setattr("sockeye_like.nn.fast_paths.mkl_is_slow", lambda: True)
    monkeypatch.setattr("sockeye_like.nn.fast_paths._LEAST_WEIGHTS", 0)
    model, inputs = tiny_model(num_layers=1), (tokens(6, 3), tokens(2, 7))
    swap_for_training(model)
    traced = trace(model, (tokens(5, 5), tokens(5, 5)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        traced(*inputs)
    operators = {event.name for event in profile.events()}
    assert {"sockeye_like::keep_mask", "aten::_convolution"} <= operators and "aten::linear" not in operators
    assert_equal_on_other_shapes(traced, model)


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(3, 3), function

    def forward(self, points):
        return self.function(self.layer(points))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, states):
        return states * 1

    @staticmethod
    def backward(ctx, incoming):
        return -incoming


UNTRACEABLE = {
    "a branch on a value": lambda states: states if states.sum() > 0 else -states,
    "a branch on a distant size": lambda states: states if states.size(1) < 500 else -states,
    "a branch on one row": lambda states: -states if states.size(0) == 1 else states,
    "a size as a number": lambda states: states / len(states),
    "a loop over positions": lambda states: sum(states[:, place] for place in range(len(states[0]))),
}


@pytest.mark.long
@pytest.mark.parametrize("case", UNTRACEABLE)
def test_what_a_trace_would_freeze_runs_eagerly_unless_the_trace_is_required(tracer, case, caplog):
    model, example = Custom(UNTRACEABLE[case]), (torch.randn(4, 5, 3),)
    with caplog.at_level("INFO", "sockeye_like"):
        assert executable(model, "trace", example, required=False) == Executable(model, "eager")
    assert re.search(f"{tracer}.*eager", caplog.text)
    with pytest.raises(UserError, match='(?s)cannot be traced.*execution="eager"'):
        executable(model, "trace", example, required=True)


@pytest.mark.parametrize(
    "function", [Reversal.apply, lambda states: states * random.random(), lambda states: sum(states.unbind(1))]
)
def test_an_exported_trace_is_compared_with_the_eager_model(monkeypatch, function):
    use_tracer(monkeypatch, "torch.export")
    with pytest.raises(UserError, match=r"(gradients|sizes).*shape \d+ x"):
        trace(Custom(function), (torch.randn(4, 5, 3),))


def test_a_batch_that_an_exported_trace_does_not_fit_runs_eagerly(monkeypatch, caplog):
    use_tracer(monkeypatch, "torch.export")
    model, points = Custom(lambda states: states / states.size(2)), torch.randn(2, 5, 4, 3)
    traced = executable(model, "trace", (torch.randn(2, 5, 1, 3),), required=True).module
    with caplog.at_level("INFO", "sockeye_like"):
        assert torch.equal(traced(points), model(points)) and torch.equal(traced(points), model(points))
    assert caplog.text.count("2 x 5 x 4 x 3") == 1


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_users_recurrent_layers_are_traced(tracer, kind):
    model, results = Custom(kind(3, 4, num_layers=2, dropout=0.3, bidirectional=True)), []
    traced, points = trace(model, (torch.randn(4, 5, 3),)), torch.randn(9, 1, 3)
    for module in (traced, model):
        torch.manual_seed(0)
        results.append(module(points))
    torch.testing.assert_close(*results)


def test_a_trace_drops_out_anew_at_each_step_while_validation_repeats(tracer):
    model = tiny_model(num_layers=1, transformer_dropout_prepost=0.5).eval()
    inputs = tokens(5, 5), tokens(5, 5)
    traced = trace(model, inputs)
    model.eval()
    assert len({traced(*inputs)[0][..., 0].sum().item() for _ in range(5)}) == 5
    assert len({model(*inputs)[0][..., 0].sum().item() for _ in range(5)}) == 1


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_trace_under_autocast_follows_the_updated_weights(tracer, dtype):
    def autocast():
        return torch.autocast("cpu", dtype, cache_enabled=False)

    model, inputs = tiny_model(num_layers=1), (tokens(6, 3), tokens(2, 7))
    with autocast():
        traced = trace(model, (tokens(5, 5), tokens(5, 5)))
    for _ in range(3):
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
        torch.testing.assert_close(
            *(outputs_and_gradients(module, model, inputs, autocast) for module in (traced, model))
        )


PRECISIONS = ["", "--amp --amp-dtype bfloat16", "--amp --amp-dtype bfloat16 --amp-level O2"]


@pytest.mark.long
@under_tracers(PRECISIONS, PRECISIONS[1:])
def test_the_trace_is_the_default_and_trains_and_resumes_to_the_same_model_as_eager(tracer, run, case):
    eager, precision = run.beside("eager"), case
    run.train(f"--max-updates 5 {precision}")
    run.train(f"--max-updates 10 {precision}")
    eager.train(f"--max-updates 10 {precision} --execution eager")
    assert f"traced with {tracer}" in run.log and "eager" not in run.log.replace(str(run.folder.parent), "")
    assert "Execution: eager" in eager.log
    assert_same_run(run, eager)


@pytest.mark.long
def test_a_run_begun_under_one_kind_of_trace_goes_on_under_the_other(run, monkeypatch):
    unbroken = run.beside("unbroken")
    for name, updates in (("torch.jit.trace", 5), ("torch.export", 10), ("torch.jit.trace", 15)):
        use_tracer(monkeypatch, name)
        run.train(f"--max-updates {updates}")
    unbroken.train("--max-updates 15")
    assert re.findall(r"traced with (\S+)", run.log) == ["torch.jit.trace", "torch.export", "torch.jit.trace"]
    assert_same_run(run, unbroken)


def train_under(tracer, words):
    use_tracer(pytest.MonkeyPatch(), tracer)
    train(words)


@pytest.mark.long
def test_two_workers_train_the_same_model_traced_as_eager_and_print_no_warning(tracer, run):
    eager, flags = run.beside("eager"), "--max-updates 5 --encoder rnn"
    ended = succeed(2, train_under, tracer, run.words(flags))
    succeed(2, train_under, tracer, eager.words(f"{flags} --execution eager"))
    assert f"traced with {tracer} on a validation batch, then DDP" in run.log
    # The data report rightly finds repeated lines in the tiny corpus.
    assert not [line for line in "".join(ended.consoles).splitlines() if "Warning" in line and "train.src" not in line]
    assert_same_run(run, eager)
