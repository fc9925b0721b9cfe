"""Building a model without its weights, on a worker that will be sent its shards, or only to describe it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch import nn

_are_needed = ContextVar("weights_are_needed", default=True)


def weights_are_needed() -> bool:
    return _are_needed.get()


@contextlib.contextmanager
def needing_weights(are_needed: bool) -> Iterator[None]:
    """The trainer wraps this around a task's building of the model that is to be trained."""
    token = _are_needed.set(are_needed)
    try:
        yield
    finally:
        _are_needed.reset(token)


def on_meta_unless_needed() -> contextlib.AbstractContextManager[object]:
    """New parameters go to the meta device. Buffers stay real, since some are computed and never stored."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    if weights_are_needed():
        return contextlib.nullcontext()
    return nn.modules.module.register_module_parameter_registration_hook(to_meta)
