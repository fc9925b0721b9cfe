import contextlib

import pytest
import torch

from sockeye_like.training.execution import executable
from test.runs import NO_DROPOUT, assert_close_run, assert_same_run
from test.tiny_models import SHAPES, tiny_model, tokens


def outputs_and_gradients(module, model, inputs, context=contextlib.nullcontext):
    torch.manual_seed(5)
    with context():
        (hidden,) = module(*inputs)
    used = [parameter for name, parameter in model.named_parameters() if not name.startswith("output")]
    return hidden, torch.autograd.grad((hidden * torch.randn_like(hidden)).sum(), used)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("attention_dropout", [0, 0.2])
def test_a_trace_equals_the_eager_model_on_other_shapes(shape, attention_dropout):
    model = tiny_model(**SHAPES[shape], transformer_dropout_attention=attention_dropout)
    traced = executable(model, "trace", (tokens(5, 5), tokens(5, 5)))
    for inputs in [(tokens(1), tokens(1)), (tokens(40, 3, 17), tokens(9, 40, 2)), (tokens(60, 2), tokens(1, 50))]:
        torch.testing.assert_close(*(outputs_and_gradients(module, model, inputs) for module in (traced, model)))


def test_a_trace_drops_out_anew_at_each_step_while_validation_repeats():
    model = tiny_model(transformer_dropout_prepost=0.5).eval()
    inputs = tokens(5, 5), tokens(5, 5)
    traced = executable(model, "trace", inputs)
    model.eval()
    assert len({traced(*inputs)[0][..., 0].sum().item() for _ in range(5)}) == 5
    assert len({model(*inputs)[0][..., 0].sum().item() for _ in range(5)}) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_trace_under_autocast_follows_the_updated_weights(dtype):
    def autocast():
        return torch.autocast("cpu", dtype, cache_enabled=False)

    model, inputs = tiny_model(), (tokens(6, 3), tokens(2, 7))
    with autocast():
        traced = executable(model, "trace", (tokens(5, 5), tokens(5, 5)))
    for _ in range(3):
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
        torch.testing.assert_close(*(outputs_and_gradients(one, model, inputs, autocast) for one in (traced, model)))


def test_the_trace_is_the_default_and_trains_the_same_model_as_eager(run):
    eager = run.beside("eager")
    run.train("--max-updates 10")
    eager.train("--max-updates 10 --execution eager")
    assert "traced with torch.jit.trace" in run.log and "Execution: eager" in eager.log
    assert_same_run(run, eager)


def test_compiling_trains_the_same_model_under_the_same_names(run, monkeypatch):
    # Generating C++ takes minutes and needs a compiler; this backend runs the captured graphs as they are.
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, **options: compile_(model, backend="eager", **options))
    eager = run.beside("eager")
    run.train(f"--max-updates 3 --optimizer sgd {NO_DROPOUT} --execution compile")
    eager.train(f"--max-updates 3 --optimizer sgd {NO_DROPOUT} --execution eager")
    assert_close_run(run, eager)
