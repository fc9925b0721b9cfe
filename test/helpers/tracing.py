"""Both kinds of trace, on whichever torch is installed."""

import pytest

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
