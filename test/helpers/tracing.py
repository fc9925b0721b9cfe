"""Both kinds of trace, on whichever torch is installed."""

import contextlib
from unittest import mock

import pytest
import torch

from sockeye_like.device import torch_compat
from sockeye_like.training.tracing.execution import executable

DEFAULT_TRACER = "torch.jit.trace" if torch_compat.has_jit_trace() else "torch.export"


def use_tracer(monkeypatch, name):
    if name == "torch.jit.trace" != DEFAULT_TRACER:
        pytest.skip("this torch has no torch.jit.trace")
    monkeypatch.setattr(torch_compat, "has_jit_trace", lambda: name == "torch.jit.trace")


def under_tracers(cases, also_exported):
    """For the fixture `tracer`: all cases under this torch's own kind of trace, and some under the slow other kind."""
    pairs = [(DEFAULT_TRACER, case) for case in cases] + [("torch.export", case) for case in also_exported]
    return pytest.mark.parametrize(("tracer", "case"), list(dict.fromkeys(pairs)), indirect=["tracer"], ids=str)


def trace(model, example):
    """A trace that may not hand a batch to the eager model, which would pass any comparison with it."""
    module = executable(model, "trace", example, required=True).module

    def traced(*inputs):
        with model.register_forward_pre_hook(lambda *_: pytest.fail("the eager model ran")):
            return module(*inputs)

    return traced


@contextlib.contextmanager
def without_inductor(backend=lambda graph, _: graph.forward):
    """Generating C++ takes minutes, so the captured graphs run as they are. Gives a list that fills with them."""
    compile_, graphs = torch.compile, []

    def noting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    with mock.patch.object(
        torch, "compile", lambda model, dynamic, options: compile_(model, backend=noting, dynamic=dynamic)
    ):
        yield graphs
