"""The batches of a corpus of any size, in bounded memory: an epoch is shuffled and sorted one block at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sockeye_like.config.data import OrderOptions
from sockeye_like.core.protocols import Batch, PlannedBatch
from sockeye_like.data.corpus import Integers
from sockeye_like.data.feed import Loader, ShuffledFeed, mixed_examples, quotas_of
from sockeye_like.data.plan import Lengths, lasting_random

#: Examples. Planning so many takes about half a second and 100 MB.
BLOCK_SIZE = 2**21


@dataclass(frozen=True)
class Examples:
    """Those of several corpora, numbered through."""

    sizes: Sequence[int]
    #: Each corpus's share of an epoch. Without them, each example comes once.
    weights: Sequence[float]
    lengths: Callable[[Integers | slice], Lengths]
    load: Loader
    #: As `ShuffledFeed` takes it
    load_varied: Callable[[Integers, str], Batch] | None = None

    @property
    def quotas(self) -> list[int]:
        return quotas_of(self.sizes, self.weights) if self.weights else list(self.sizes)

    def of_block(self, number: int, count: int, seed: int, epoch: int) -> Integers:
        """Thousands of short runs from all over the corpus. They mix its domains, and are quick to read from a disk."""
        random = lasting_random(seed, epoch, 2)
        total = sum(self.quotas)
        runs = np.sort(np.array_split(random.permutation(-(-total // count)), count)[number])
        places = (runs[:, None] * count + np.arange(count)).ravel()
        places = places[places < total]
        return self._weighted(places, random) if self.weights else places

    def _weighted(self, places: Integers, random: np.random.RandomState) -> Integers:
        """A corpus is repeated whole as often as fits into its quota, and an evenly spaced sample fills the rest."""
        parts, first_place, first_example = [], 0, 0
        for size, quota in zip(self.sizes, self.quotas, strict=True):
            own, rest = places[(places >= first_place) & (places < first_place + quota)] - first_place, quota % size
            sampled = random.randint(size) + (own * (size / max(1, rest))).astype(np.int64)
            parts.append(first_example + np.where(own < rest, sampled, own) % size)
            first_place, first_example = first_place + quota, first_example + size
        return np.concatenate(parts)


class BlockFeed:
    """A `Feed`. Each block is a `ShuffledFeed`, so a resume may change the seed or the batches here too.

    A corpus that fits into one block is planned whole. So is any corpus in a run whose state names no block size.
    """

    def __init__(self, examples: Examples, options: OrderOptions, seed: int) -> None:
        self._examples, self._options, self._seed = examples, options, seed
        self._block_size = BLOCK_SIZE if sum(examples.quotas) > BLOCK_SIZE else None
        #: The seed that divides the present epoch into blocks
        self._dividing_seed = seed
        self.epoch, self._number = 0, 0
        #: The present block and those that `peek` has looked into
        self._open: dict[int, ShuffledFeed] = {}

    @property
    def epochs_done(self) -> float:
        done = self._block(self._number).epochs_done
        return done if self._count == 1 else self.epoch + (self._number + done - self.epoch) / self._count

    @property
    def batches_in_epoch(self) -> int:
        """With several blocks, an estimate from the present one."""
        return self._block(self._number).batches_in_epoch * self._count

    def peek(self, count: int) -> list[PlannedBatch]:
        batches: list[PlannedBatch] = []
        for number in range(self._number, self._count):
            if len(batches) == count:
                break
            batches += self._block(number).peek(count - len(batches))
        return batches

    def take(self, count: int) -> list[PlannedBatch]:
        batches, epoch = list[PlannedBatch](), self.epoch
        while len(batches) < count and self.epoch == epoch:
            block = self._block(self._number)
            batches += block.take(count - len(batches))
            if block.epoch > epoch:
                del self._open[self._number]
                self._number += 1
            if self._number == self._count:
                self.epoch, self._number, self._dividing_seed = epoch + 1, 0, self._seed
        return batches

    def state_dict(self) -> dict[str, Any]:
        state = self._block(self._number).state_dict()
        place = {"size": self._block_size, "seed": self._dividing_seed, "number": self._number}
        return state | ({"block": place} if self._block_size else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        place = state.get("block", {"size": None, "seed": self._seed, "number": 0})
        self._block_size, self._dividing_seed, self._number = place["size"], place["seed"], place["number"]
        self.epoch, self._open = state["epoch"], {}
        self._block(self._number).load_state_dict(state)

    @property
    def _count(self) -> int:
        return -(-sum(self._examples.quotas) // self._block_size) if self._block_size else 1

    def _block(self, number: int) -> ShuffledFeed:
        if number not in self._open:
            self._open[number] = self._part(number) if self._block_size else self._whole()
            self._open[number].epoch = self.epoch
        return self._open[number]

    def _whole(self) -> ShuffledFeed:
        given = self._examples
        mix = functools.partial(mixed_examples, given.sizes, given.weights) if given.weights else None
        return ShuffledFeed(given.lengths(slice(None)), given.load, self._options, self._seed, mix, given.load_varied)

    def _part(self, number: int) -> ShuffledFeed:
        given, varied = self._examples, self._examples.load_varied
        own = given.of_block(number, self._count, self._dividing_seed, self.epoch)
        return ShuffledFeed(
            given.lengths(own),
            lambda rows: given.load(own[rows]),
            self._options,
            self._seed * self._count + number,
            load_varied=(lambda rows, seed: varied(own[rows], seed)) if varied else None,
        )
