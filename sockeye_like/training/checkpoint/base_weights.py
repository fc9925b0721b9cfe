"""Frozen weights that a run stores once, so that its checkpoints and states hold only what trains."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.device.meta import weights_are_needed
from sockeye_like.storage.model_dir import BASE_NAME
from sockeye_like.storage.weights import load_weights


@contextlib.contextmanager
def leaving_out(model: nn.Module, names: Collection[str]) -> Iterator[None]:
    """While it lasts, the model's state dict neither has nor needs these."""

    def drop(_: nn.Module, state: dict[str, Tensor], *__: Any) -> None:
        for name in names:
            state.pop(name, None)

    def excuse(_: nn.Module, keys: Any) -> None:
        keys.missing_keys[:] = [name for name in keys.missing_keys if name not in names]

    with model.register_state_dict_post_hook(drop), model.register_load_state_dict_post_hook(excuse):
        yield


@torch.no_grad()
def restore(base_weights: Mapping[str, Tensor], folder: Path) -> None:
    """A resume goes on with the run's own copy, since the model that it began from may have changed."""
    if not weights_are_needed():
        return
    stored = load_weights(folder / BASE_NAME)
    for name, tensor in base_weights.items():
        if name not in stored or stored[name].shape != tensor.shape:
            raise UserError(f"{folder / BASE_NAME} belongs to another run: it has no such {name}. Copy it again.")
        tensor.copy_(stored[name])
