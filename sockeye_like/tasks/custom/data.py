"""A DataLoader as a batch loader. Its order and its random transforms become functions of the seed."""

import contextlib
import functools
import signal
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Batch, PlannedBatch
from sockeye_like.device.rng import HostRandomState, seed_host
from sockeye_like.device.torch_compat import map_leaves, stop_loader_processes
from sockeye_like.process.lifecycle import STOP_SIGNALS

Loader = DataLoader[Any]


def as_loaders(training: Any, validation: Any, batch_size: int | None) -> tuple[Loader, Loader | None]:
    """A validation dataset is batched as the training data is."""
    _check(training, "training")
    if isinstance(training, DataLoader) == bool(batch_size):
        raise UserError("Give batch_size with a training dataset, and leave it out with a DataLoader.")
    if not isinstance(training, DataLoader):
        training = DataLoader(training, batch_size, shuffle=not is_stream(training))
    if validation is None:
        return training, None
    _check(validation, "validation")
    if not isinstance(validation, DataLoader):
        if training.batch_size is None:
            raise UserError("The training DataLoader has no batch_size, so give the validation data a DataLoader too.")
        validation = DataLoader(validation, training.batch_size, collate_fn=training.collate_fn)
    return training, validation


def is_stream(data: Any) -> bool:
    return isinstance(data.dataset if isinstance(data, DataLoader) else data, IterableDataset)


def _check(data: Any, role: str) -> None:
    if is_stream(data):
        return
    dataset = data.dataset if isinstance(data, DataLoader) else data
    if not all(hasattr(dataset, name) for name in ("__getitem__", "__len__")):
        raise UserError(
            f"The {role} data must be an IterableDataset or a dataset that has a length and takes indices, "
            f"not {type(dataset).__name__}."
        )
    if not len(data):
        raise UserError(f"The {role} data must fill at least one batch.")
    if isinstance(getattr(data, "sampler", None), DistributedSampler):
        raise UserError("The trainer shares batches out itself. Use shuffle=True in place of DistributedSampler.")


@dataclass(frozen=True)
class Movable:
    """Gives tuples, lists and dictionaries of tensors the methods that the trainer calls."""

    content: Any

    def pin_memory(self) -> "Movable":
        return Movable(map_leaves(lambda leaf: leaf.pin_memory() if _is_dense_on_cpu(leaf) else leaf, self.content))

    def to(self, device: torch.device) -> Any:
        def moved(leaf: Any) -> Any:
            if _is_dense_on_cpu(leaf):
                return leaf.to(device, non_blocking=True)
            return leaf.to(device) if hasattr(leaf, "to") else leaf

        return map_leaves(moved, self.content)


def _is_dense_on_cpu(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.layout == torch.strided


@contextlib.contextmanager
def seeded(*key: int) -> Iterator[int]:
    """A user's code may draw from any of the three generators."""
    seed, found = int(np.random.SeedSequence(key).generate_state(1)[0]), HostRandomState()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        seed_host(seed)
        try:
            yield seed
        finally:
            found.restore()


class _Epoch(Dataset[Any]):
    """The batches of one pass, by their number."""

    def __init__(self, loader: Loader, seed: int, epoch: int) -> None:
        self.dataset, self._collate, self._key = loader.dataset, loader.collate_fn, (seed, epoch)
        self._is_batched = loader.batch_sampler is not None
        order: Any = loader.batch_sampler if self._is_batched else loader.sampler
        with seeded(seed, epoch) as derived:
            for sampler in (order, getattr(order, "sampler", None)):
                if set_epoch := getattr(sampler, "set_epoch", None):
                    set_epoch(epoch)
                if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                    generator.manual_seed(derived)
            self._indices = list(order)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, number: int) -> Any:
        dataset, indices = self.dataset, self._indices[number]
        with seeded(*self._key, number + 1):
            return self._collate([dataset[index] for index in indices] if self._is_batched else dataset[indices])

    def planned(self, number: int, load: Callable[[int], Any]) -> PlannedBatch:
        examples = len(self._indices[number]) if self._is_batched else 1
        return PlannedBatch(examples, examples, lambda: Movable(load(number)), is_estimate=True)


def validation_batches(loader: Loader) -> list[PlannedBatch]:
    epoch = _Epoch(loader, 0, 0)
    return [epoch.planned(number, epoch.__getitem__) for number in range(len(epoch))]


class MapBatchLoader:
    def __init__(self, loader: Loader, seed: int) -> None:
        self._loader, self._seed = loader, seed
        self.epoch, self._taken = 0, 0
        self._current: _Epoch | None = None
        #: The batches that this worker will be asked for, as the loader's own processes make them, and the next of them
        self._stream: Iterator[Any] = iter(())
        self._coming: tuple[_Epoch, int] | None = None

    @property
    def epochs_done(self) -> float:
        return self.epoch + (self._taken / self.batches_in_epoch if self._taken else 0.0)

    @property
    def batches_in_epoch(self) -> int:
        return len(self._batches())

    def peek(self, count: int) -> list[PlannedBatch]:
        batches = self._batches()
        numbers = range(self._taken, min(self._taken + count, len(batches)))
        return [batches.planned(number, functools.partial(self._load, batches)) for number in numbers]

    def take(self, count: int) -> list[PlannedBatch]:
        batches = self.peek(count)
        self._taken += len(batches)
        if self._taken == self.batches_in_epoch:
            self.epoch, self._taken, self._current = self.epoch + 1, 0, None
        return batches

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "taken": self._taken}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.epoch, self._taken, self._current = state["epoch"], state["taken"], None

    def close(self) -> None:
        stream, self._stream, self._coming = self._stream, iter(()), None
        stop_loader_processes(stream)

    def _batches(self) -> _Epoch:
        if self._current is None:
            self._current = _Epoch(self._loader, self._seed, self.epoch)
        return self._current

    def _load(self, batches: _Epoch, number: int) -> Batch:
        stride, loader = dist.get_world_size() if dist.is_initialized() else 1, self._loader
        if self._coming != (batches, number):
            strided_loader = DataLoader(
                batches,
                batch_size=None,
                sampler=range(number, len(batches), stride),
                collate_fn=_unchanged,
                **process_settings(loader),
            )
            self._stream = iter(strided_loader)
        self._coming = batches, number + stride
        return next(self._stream)


def process_settings(loader: Loader) -> dict[str, Any]:
    """The arguments with which a DataLoader of ours uses processes as the user's does."""
    return {
        "num_workers": loader.num_workers,
        "prefetch_factor": loader.prefetch_factor,
        "pin_memory": loader.pin_memory,
        "multiprocessing_context": loader.multiprocessing_context,
        "worker_init_fn": functools.partial(_start_process, loader.worker_init_fn),
    }


def _unchanged(batch: Any) -> Any:
    return batch


def _start_process(initialize: Callable[[int], None] | None, number: int) -> None:
    # A stop signal goes to the whole process group, and the trainer needs these processes until it has saved.
    for stop in (signal.SIGINT, *STOP_SIGNALS):
        signal.signal(stop, signal.SIG_IGN)
    if (info := get_worker_info()) and isinstance(info.dataset, _Epoch):
        # That is where a user's code looks for its own dataset. torch has frozen the object.
        object.__setattr__(info, "dataset", info.dataset.dataset)
    if initialize:
        initialize(number)
