"""An iterable dataset as a batch loader.

Every worker reads the whole stream and trains on its share of the batches. So the run does not depend on the number of
workers, and its position is one number: a resume reads the epoch again up to there.
"""

import copy
import functools
import itertools
import logging
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import PlannedBatch
from sockeye_like.device.torch_compat import map_leaves, stop_loader_processes
from sockeye_like.tasks.custom.data import Loader, Movable, process_settings, seeded

logger = logging.getLogger(__name__)

#: Stands for the share of an epoch that is done, or left, where its length is unknown or was wrong
_A_LITTLE = 1e-9


@dataclass(frozen=True)
class _Read:
    examples: int
    #: The collated batch, unless it is a global one
    content: Any
    #: Its examples, where the batch can be cut
    items: Sequence[Any] | None
    checksum: int
    collate: Callable[[Sequence[Any]], Any]

    def planned(self, is_last: bool = False) -> PlannedBatch:
        widths = np.ones(1 if self.items is None else self.examples, int)

        def load_rows(rows: Any) -> Movable:
            # It may be loaded again, and a task may change what it is given.
            if self.items is None or (self.content is not None and len(rows) == self.examples):
                return Movable(copy.deepcopy(self.content))
            return Movable(self.collate(map_leaves(_copied, [self.items[row] for row in rows])))

        return PlannedBatch(self.examples, self.examples, widths, load_rows, 2 * self.checksum + is_last)


class _Reader:
    """One pass over the stream. Of a global batch, each worker collates only its share."""

    def __init__(self, loader: Loader, seed: int, epoch: int, is_global: bool = False) -> None:
        self._key, self._number, self._collate = (seed, epoch), 0, loader.collate_fn
        is_batched = loader.batch_size is not None
        # Sending a batch from another process twice, whole and in examples, would be slow.
        keeps_items = is_batched and (is_global or not loader.num_workers)
        counting_loader = DataLoader(
            loader.dataset,
            loader.batch_size,
            drop_last=loader.drop_last,
            collate_fn=functools.partial(_counted, None if is_global else loader.collate_fn, is_batched, keeps_items),
            **process_settings(loader),
        )
        with seeded(seed, epoch):
            if set_epoch := getattr(loader.dataset, "set_epoch", None):
                set_epoch(epoch)
            self._batches = iter(counting_loader)

    def __iter__(self) -> Iterator[_Read]:
        return self

    def __next__(self) -> _Read:
        self._number += 1
        with seeded(*self._key, self._number):
            examples, content, items = next(self._batches)
        checksum = _checksum(items if content is None else content)
        return _Read(examples, content, items, checksum, functools.partial(self._collated, self._number))

    def _collated(self, number: int, items: Sequence[Any]) -> Any:
        with seeded(*self._key, number):
            return self._collate(list(items))

    def close(self) -> None:
        stop_loader_processes(self._batches)


def _counted(
    collate: Callable[[Any], Any] | None, is_batched: bool, keeps_items: bool, items: Any
) -> tuple[int, Any, Any]:
    # A collate function may take keys out of the examples.
    kept = [copy.copy(item) if isinstance(item, dict) else item for item in items] if keeps_items else None
    return len(items) if is_batched else 1, collate(items) if collate else None, kept


def _copied(leaf: Any) -> Any:
    """A deep copy of a view would copy the whole tensor behind it."""
    return leaf.clone() if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)


def _checksum(value: Any, so_far: int = 0) -> int:
    """Only the tensors, arrays, numbers and strings in `value` count."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, tuple | list):
        return functools.reduce(lambda total, member: _checksum(member, total), value, so_far)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and value.numel():
        value = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), so_far)
    return zlib.crc32(repr(value).encode(), so_far) if isinstance(value, str | bytes | int | float) else so_far


def read_whole(loader: Loader) -> list[PlannedBatch]:
    """Reads a stream of validation data into memory."""
    reader = _Reader(loader, 0, 0)
    try:
        batches = [read.planned() for read in reader]
    finally:
        reader.close()
    if not batches:
        raise UserError("The validation data must fill at least one batch.")
    return batches


class IterableBatchLoader:
    def __init__(self, loader: Loader, seed: int, is_global: bool = False) -> None:
        self._loader, self._seed, self._is_global = loader, seed, is_global
        self.batches_in_epoch = len(loader) if hasattr(loader.dataset, "__len__") else 0
        self.epoch, self._taken = 0, 0
        #: The checksum of the last batch that was taken
        self._checksum = 0
        self._reader: _Reader | None = None
        self._ahead: deque[_Read] = deque()

    @property
    def epochs_done(self) -> float:
        share = self._taken / self.batches_in_epoch if self.batches_in_epoch else _A_LITTLE
        return self.epoch + (min(share, 1 - _A_LITTLE) if self._taken else 0.0)

    def peek(self, count: int) -> list[PlannedBatch]:
        # One more, to know whether the epoch ends here.
        self._read_ahead(count + 1)
        coming = itertools.islice(self._ahead, count)
        return [read.planned(is_last=read is self._ahead[-1]) for read in coming]

    def take(self, count: int) -> list[PlannedBatch]:
        batches = self.peek(count)
        for _ in batches:
            self._checksum = self._ahead.popleft().checksum
        self._taken += len(batches)
        if not self._ahead:
            self._end_epoch()
        return batches

    def largest(self) -> list[PlannedBatch]:
        return self.peek(1) if self._is_global else []

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "taken": self._taken, "checksum": self._checksum}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()
        self.epoch, self._taken, self._checksum = state["epoch"], state["taken"], state["checksum"]

    def close(self) -> None:
        reader, self._reader = self._reader, None
        self._ahead.clear()
        if reader:
            reader.close()

    def _end_epoch(self) -> None:
        self.close()
        self.epoch, self._taken = self.epoch + 1, 0

    def _read_ahead(self, count: int) -> None:
        if self._reader is None:
            self._reader = _Reader(self._loader, self._seed, self.epoch, self._is_global)
            if self._taken:
                self._catch_up(self._reader)
        self._ahead.extend(itertools.islice(self._reader, max(0, count - len(self._ahead))))
        if self._ahead:
            return
        if not self._taken:
            raise UserError(
                f"The training data gave no batch in epoch {self.epoch + 1}. "
                "An iterable dataset must start again each time that it is iterated."
            )
        logger.warning("The stream now ends after %d batches or fewer, so the next epoch begins.", self._taken)
        self._end_epoch()
        self._read_ahead(count)

    def _catch_up(self, reader: _Reader) -> None:
        logger.info("Reading the stream again up to batch %d of epoch %d.", self._taken, self.epoch + 1)
        last = next(itertools.islice(reader, self._taken - 1, None), None)
        if last is None or last.checksum != self._checksum:
            logger.warning(
                "The stream has not given the same batches as before. Training goes on, but may repeat or miss "
                "examples, and will differ from an unbroken run."
            )
