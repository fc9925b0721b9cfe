"""Weight files: flat state dicts, read without unpickling any object."""

import contextlib
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.runtime.files import replacing

BEST_NAME = "params.best"
AVERAGE_NAME = "params.average"

Weights = dict[str, Tensor]


def params_name(checkpoint: int) -> str:
    return f"params.{checkpoint:05d}"


def copy_to_cpu(weights: Mapping[str, Any], dtype: torch.dtype | None = None) -> Weights:
    """Tied weights stay one tensor, and so take their room in a file once."""
    copies: dict[tuple[int, torch.Size], Tensor] = {}
    result: dict[str, Any] = {}
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor):
            # Such as the step count in a user's optimizer
            result[name] = tensor
            continue
        key = tensor.data_ptr(), tensor.shape
        if key not in copies:
            copies[key] = tensor.detach().to("cpu", dtype if tensor.is_floating_point() else None, copy=True)
        result[name] = copies[key]
    return result


def save_tensors(content: Any, path: Path) -> None:
    with replacing(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # After a failed write, torch's writer fails again as it closes and hides the cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def load_weights(path: Path) -> Weights:
    if not path.is_file():
        found = sorted(other.name for other in path.parent.glob("params.*") if other.exists())
        raise UserError(f"There is no file {path}. The folder has: {', '.join(found) or 'no weight file yet'}.")
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is not a file of plain tensors, and is not loaded.") from error
    except Exception as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}), or is no weight file. Copy it again.") from error
    if not isinstance(weights, dict) or not all(isinstance(tensor, Tensor) for tensor in weights.values()):
        raise UserError(f"{path} is not a flat dictionary of tensors.")
    return weights


@contextlib.contextmanager
def belonging_to_the_config(path: Path) -> Iterator[None]:
    """Around putting the weights of `path` into a model."""
    try:
        yield
    except RuntimeError as error:
        details = " ".join(str(error).split())[:400]
        raise UserError(f"{path} belongs to another model than the config beside it describes: {details}") from error
