"""Random numbers as a function of the seed and a batch's number in the run, never of the worker."""

import contextlib
import hashlib
import os
from collections.abc import Iterator

import torch


def reseed(device: torch.device, seed: int, purpose: int | str) -> None:
    derived = int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:7], "little")
    torch.default_generator.manual_seed(derived)
    if device.type == "cuda":
        torch.cuda.manual_seed(derived)


@contextlib.contextmanager
def own_randomness(device: torch.device, deterministic: bool) -> Iterator[None]:
    """Leaves the caller's random state and choice of algorithms as they were."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        if deterministic:
            # cuBLAS repeats its results only with a fixed workspace.
            if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
                os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
                undo.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG")
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True)
        yield
