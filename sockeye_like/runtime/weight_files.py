"""Weight files: flat state dicts, read without unpickling any object."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.runtime.best_link import BEST_NAME as BEST_NAME
from sockeye_like.runtime.best_link import followed
from sockeye_like.runtime.memory import is_out_of_memory
from sockeye_like.runtime.tensor_files import Damaged, load_tensors

AVERAGE_NAME = "params.average"
#: The frozen weights of a run with adapters
BASE_NAME = "params.base"

Weights = dict[str, Tensor]


def params_name(checkpoint: int) -> str:
    return f"params.{checkpoint:05d}"


def digest_of_weights(weights: Weights) -> str:
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(tensor.numpy(force=True).tobytes())
    return digest.hexdigest()[:16]


def copy_to_cpu(weights: Mapping[str, Any], dtype: torch.dtype | None = None) -> Weights:
    """Tied weights stay one tensor, and so take their room in a file once."""
    return _each(weights, lambda one: one.to("cpu", dtype if one.is_floating_point() else None, copy=True))


def on_cpu(weights: Mapping[str, Any]) -> Weights:
    """To be saved at once: what is on the CPU already is not copied, unless it is a part of something larger."""
    return _each(weights, lambda one: one.to("cpu", copy=one.nbytes != one.untyped_storage().nbytes()))


def _each(weights: Mapping[str, Any], convert: Callable[[Tensor], Tensor]) -> Weights:
    copies: dict[tuple[object, ...], Tensor] = {}
    result: dict[str, Any] = {}
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor):
            # Such as the step count in a user's optimizer
            result[name] = tensor
            continue
        # A square matrix and its transpose differ only in their strides.
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in copies:
            copies[key] = convert(tensor.detach())
        result[name] = copies[key]
    return result


def load_weights(path: Path) -> Weights:
    path = followed(path)
    if not path.is_file():
        found = sorted(other.name for other in path.parent.glob("params.*") if other.exists())
        raise UserError(f"There is no file {path}. The folder has: {', '.join(found) or 'no weight file yet'}.")
    try:
        weights = load_tensors(path)
    except pickle.UnpicklingError as error:
        if "zipfile format" in str(error):
            raise UserError(
                f"{path} has the format of torch before 1.6, which torch {torch.__version__} cannot read safely. Load "
                "it and save it again with torch 2.15 or older."
            ) from error
        raise UserError(f"{path} is not a file of plain tensors, and is not loaded.") from error
    except Damaged as error:
        name = f"{path} (a link to {path.readlink()})" if path.is_symlink() else path
        raise UserError(f"{name} is damaged ({error}), or is no weight file. Copy it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if not isinstance(weights, dict) or not all(isinstance(tensor, Tensor) for tensor in weights.values()):
        raise UserError(f"{path} is not a flat dictionary of tensors.")
    return weights


@contextlib.contextmanager
def belonging_to_the_config(path: Path) -> Iterator[None]:
    """Around putting the weights of `path` into a model."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        details = " ".join(str(error).split())[:400]
        raise UserError(f"{path} belongs to another model than the config beside it describes: {details}") from error
