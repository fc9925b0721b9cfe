"""Turning an allocator's failure into advice."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sockeye_like.core.errors import RunFailed


@contextlib.contextmanager
def explaining_lack_of_memory(inputs: Sequence[Tensor]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # On a CPU, and from within a trace, it is a plain RuntimeError.
        signs = ("out of memory", "allocate memory", "bad_alloc")
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)):
            raise
        shapes = " and ".join(" x ".join(map(str, tensor.shape)) for tensor in inputs)
        raise RunFailed(
            f"Out of memory on {inputs[0].device}, on a batch of shape {shapes}. Lower --batch-size (for speech, "
            "--batch-frames) and raise --update-interval to match; --amp, --activation-checkpointing and for text "
            "--batch-type max-word help too. The run resumes with any of these."
        ) from error
