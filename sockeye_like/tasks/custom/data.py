"""A DataLoader as a batch loader. Its order and its random transforms become functions of the seed."""

import contextlib
import functools
import itertools
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Batch, PlannedBatch
from sockeye_like.device.rng import HostRandomState, seed_host
from sockeye_like.device.torch_compat import map_leaves, stop_loader_processes
from sockeye_like.process.lifecycle import STOP_SIGNALS

Loader = DataLoader[Any]
#: A batch's number in its epoch, and some of its rows
_Key = tuple[int, tuple[int, ...]]


def as_loaders(
    training: Any, validation: Any, batch_size: int | None, global_batch_size: int | None
) -> tuple[Loader, Loader | None]:
    """A validation dataset is batched as the training data is."""
    _check(training, "training")
    if not isinstance(training, DataLoader):
        if bool(batch_size) == bool(global_batch_size):
            raise UserError("Give either global_batch_size or batch_size with a training dataset.")
        training = DataLoader(training, batch_size or global_batch_size, shuffle=not is_stream(training))
    elif batch_size:
        raise UserError("Give batch_size with a training dataset, and leave it out with a DataLoader.")
    elif global_batch_size:
        training = _with_batch_size(training, global_batch_size)
    if validation is None:
        return training, None
    _check(validation, "validation")
    if not isinstance(validation, DataLoader):
        if training.batch_size is None:
            raise UserError("The training DataLoader has no batch_size, so give the validation data a DataLoader too.")
        validation = DataLoader(validation, training.batch_size, collate_fn=training.collate_fn)
    return training, validation


def _with_batch_size(loader: Loader, size: int) -> Loader:
    if loader.batch_size is None:
        raise UserError("global_batch_size needs a DataLoader that makes the batches itself, without a batch_sampler.")
    sampler = None if is_stream(loader) else loader.sampler
    kept: dict[str, Any] = process_settings(loader) | {"worker_init_fn": loader.worker_init_fn}
    return DataLoader(
        loader.dataset, size, sampler=sampler, collate_fn=loader.collate_fn, drop_last=loader.drop_last, **kept
    )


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
        def pinned(leaf: Any) -> Any:
            if not _is_dense_on_cpu(leaf):
                return leaf
            # torch pins by copying into the same strides, which fails for an expanded tensor.
            return (leaf.clone() if 0 in leaf.stride() else leaf).pin_memory()

        return Movable(map_leaves(pinned, self.content))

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
        _seed_all(seed)
        try:
            yield seed
        finally:
            found.restore()


def _seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    seed_host(seed)


class _Epoch(Dataset[Any]):
    """The batches of one epoch. With `seeds_each_example`, random transforms are the same however a batch is cut."""

    def __init__(self, loader: Loader, seed: int, epoch: int, seeds_each_example: bool = False) -> None:
        self._seeds_each_example = seeds_each_example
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

    def __getitem__(self, key: _Key) -> Any:
        (number, rows), examples = key, []
        indices = self._indices[number]
        with seeded(*self._key, number + 1) as seed:
            if not self._is_batched:
                return self._collate(self.dataset[indices])
            for row in rows:
                if self._seeds_each_example:
                    _seed_all(seed + row)
                examples.append(self.dataset[indices[row]])
            return self._collate(examples)

    def size(self, number: int) -> int:
        return len(self._indices[number]) if self._is_batched else 1

    def planned(self, number: int, load: Callable[[_Key], Any]) -> PlannedBatch:
        size = self.size(number)
        return PlannedBatch(size, size, np.ones(size, int), lambda rows: Movable(load((number, tuple(map(int, rows))))))


def validation_batches(loader: Loader) -> list[PlannedBatch]:
    epoch = _Epoch(loader, 0, 0)
    return [epoch.planned(number, epoch.__getitem__) for number in range(len(epoch))]


class MapBatchLoader:
    def __init__(self, loader: Loader, seed: int, is_global: bool = False) -> None:
        self._loader, self._seed, self._is_global = loader, seed, is_global
        self.epoch, self._taken = 0, 0
        self._current: _Epoch | None = None
        #: The passes that this worker will ask for: as the loader's own processes make them, and their keys
        self._stream: Iterator[Any] = iter(())
        self._coming: Iterator[tuple[_Epoch, _Key]] = iter(())
        self.foresee(lambda size: [range(size)], 1)

    def foresee(self, passes_of: Callable[[int], Sequence[Any]], stride: int) -> None:
        self._passes_of, self._stride, self._coming = passes_of, stride, iter(())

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

    def largest(self) -> list[PlannedBatch]:
        """No lengths are known. A model that is not given a global size may need its batches whole."""
        return self.peek(1) if self._is_global else []

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "taken": self._taken}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.epoch, self._taken, self._current = state["epoch"], state["taken"], None

    def close(self) -> None:
        stream, self._stream, self._coming = self._stream, iter(()), iter(())
        stop_loader_processes(stream)

    def _batches(self) -> _Epoch:
        if self._current is None:
            self._current = _Epoch(self._loader, self._seed, self.epoch, self._is_global)
        return self._current

    def _load(self, batches: _Epoch, key: _Key) -> Batch:
        if not self._loader.num_workers:
            return batches[key]
        if next(self._coming, None) != (batches, key):
            keys, expected = itertools.tee(self._keys_from(batches, key))
            settings = process_settings(self._loader)
            self._stream = iter(DataLoader(batches, batch_size=None, sampler=keys, collate_fn=_unchanged, **settings))
            self._coming = ((batches, later) for later in itertools.islice(expected, 1, None))
        return next(self._stream)

    def _keys_from(self, batches: _Epoch, first: _Key) -> Iterator[_Key]:
        """A trial or a dummy pass is foreseen by nobody, and so comes alone."""

        def keys_of(number: int) -> list[_Key]:
            return [(number, tuple(map(int, rows))) for rows in self._passes_of(batches.size(number))]

        if first not in (keys := keys_of(first[0])):
            yield first
            return
        yield from keys[keys.index(first) :]
        for number in range(first[0] + self._stride, len(batches), self._stride):
            yield from keys_of(number)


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
