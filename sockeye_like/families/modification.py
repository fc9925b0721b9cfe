"""Applying a user's ``modify_model`` to a model of any family, and finding out what it has changed."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Modification, ModifyModel
from sockeye_like.device.meta import on_meta_unless_needed
from sockeye_like.device.rng import isolated_randomness, reseed
from sockeye_like.nn.fast_paths import sparing_memory
from sockeye_like.storage.checksums import digest_of

_CPU = torch.device("cpu")
#: Attributes of a module that say nothing of what it computes, or are looked at in another way
_NOT_STRUCTURE = ("training", "_parameters", "_buffers", "_modules", "_flat_weights", "_flat_weight_refs")
_ADVICE = (
    "Decoding calls the model's parts, not its forward method, and gives a native decoder's layers one position at a "
    "time, as (rows, size). So change or hook the parts, and let a layer that is added to a decoder treat each "
    "position by itself."
)


class Modified(NamedTuple):
    record: Modification
    new_modules: list[nn.Module]
    new_parameters: list[nn.Parameter]


def apply_function(model: nn.Module, function: ModifyModel, seed: int) -> None:
    """Afterward `model` itself is what the function has returned, so that all who hold it have the change."""
    kind, is_training = type(model), model.training
    is_meta = any(parameter.is_meta for parameter in model.parameters())
    # Its random numbers are the same on every worker, on a resume and in load, whatever was drawn before.
    with isolated_randomness(_CPU, False), on_meta_unless_needed() if is_meta else contextlib.nullcontext():
        reseed(_CPU, seed, "modify_model")
        result = function(model)
    if result is not model:
        if not isinstance(result, kind) or model in result.modules():
            raise UserError(
                f"modify_model must return the model that it has changed, or another {kind.__name__}, but it has "
                f"returned {'None' if result is None else f'a {type(result).__name__}'}. A wrapper around the whole "
                "model would take no part in decoding."
            )
        model.__class__, model.__dict__ = type(result), vars(result)
    model.train(is_training)


def modify(model: nn.Module, function: ModifyModel, seed: int) -> Modified:
    """Applies the function for training, which must also know what it has changed."""
    before, known = _structure(model), {*model.modules(), *model.parameters()}
    apply_function(model, function, seed)
    tensors = [(name, tuple(each.shape), each.requires_grad) for name, each in model.state_dict(keep_vars=True).items()]
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return Modified(
        Modification(name, seed, digest_of(repr(tensors).encode()), _structure(model) != before),
        [module for module in model.modules() if module not in known],
        [parameter for parameter in model.parameters() if parameter not in known],
    )


def _structure(model: nn.Module) -> list[Any]:
    """All that its results depend on, apart from the values that a weight file brings."""
    stored, parts = model.state_dict(keep_vars=True), list(model.named_modules(remove_duplicate=False))
    first_names = {tensor: name for name, tensor in reversed(stored.items())}
    classes = dict.fromkeys(kind for _, part in parts for kind in type(part).__mro__)
    return [
        [(name, tensor.shape, tensor.dtype, first_names[tensor]) for name, tensor in stored.items()],
        [(name, _shown(buffer)) for name, buffer in model.named_buffers() if name not in stored],
        [(name, type(part)) for name, part in parts],
        [{key: _shown(value) for key, value in vars(part).items() if key not in _NOT_STRUCTURE} for _, part in parts],
        [{key: value for key, value in vars(kind).items() if callable(value)} for kind in classes],
    ]


def _shown(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_meta:
        return id(value), repr(value.detach().double().sum().item())
    return repr(value)


@torch.no_grad()
def check_decoding(model: nn.Module, new_parameters: Sequence[nn.Parameter]) -> None:
    """Refuses a model that would decode otherwise than it trains. Some models decode by their forward pass anyway."""
    both_ways: Callable[[], list[tuple[Tensor, Tensor]]] | None = getattr(model, "trained_and_decoded_states", None)
    if both_ways is None:
        return
    with contextlib.ExitStack() as undo, isolated_randomness(_CPU, False), sparing_memory(True):
        undo.callback(model.train, model.training)
        model.eval()
        reseed(_CPU, 0, "example")
        # An adapter often starts at zero, and would do nothing in either way.
        for parameter in new_parameters:
            if not parameter.any():
                undo.callback(parameter.zero_)
                parameter.normal_(std=0.5 * parameter[:1].numel() ** -0.5 if parameter.ndim else 0.5)
        try:
            pairs = both_ways()
        except Exception as error:
            error.add_note(f"This happened as the result of modify_model was tried on an example. {_ADVICE}")
            raise
    is_exact = all(parameter.dtype == torch.float32 for parameter in model.parameters())
    for trained, decoded in pairs:
        tolerance = (1e-3 if is_exact else 0.1) * trained.abs().max()
        if trained.shape != decoded.shape or (trained - decoded).abs().max() > tolerance:
            raise UserError(f"The result of modify_model would decode otherwise than it trains. {_ADVICE}")
