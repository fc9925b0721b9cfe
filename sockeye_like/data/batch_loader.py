"""The batches of one epoch after another, and finding the place again on a resume."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sockeye_like.config.options import plain_values
from sockeye_like.core.protocols import Batch, PlannedBatch
from sockeye_like.data.corpus import Integers
from sockeye_like.data.options import BatchOptions, OrderOptions
from sockeye_like.data.plan import Lengths, Plan, shuffled_plan, sorted_plan, stable_rng

Loader = Callable[[Integers], Batch]


class ShuffledBatchLoader:
    """Each example comes once an epoch, also where a resume changes the seed or the batch size in mid-epoch.

    So an epoch is a list of stages: each plans, with its own settings, what the stages before it left over.
    """

    def __init__(
        self,
        lengths: Lengths,
        load: Loader,
        options: OrderOptions,
        seed: int,
        mix: Callable[[int, int], Integers] | None = None,
        load_varied: Callable[[Integers, str], Batch] | None = None,
    ) -> None:
        """`mix` gives the examples of a seed and an epoch. `load_varied` takes a seed, and may change their lengths."""
        self._mix, self._load_varied = mix, load_varied
        self._lengths = lengths
        self._load = load
        self._settings = {"seed": seed, "batches": plain_values(options)}
        self.epoch = 0
        self._earlier_stages: list[dict[str, Any]] = []
        self._taken = 0
        self._current: Plan | None = None

    @property
    def epochs_done(self) -> float:
        taken = self._taken + self._taken_earlier
        return self.epoch + (taken / self.batches_in_epoch if taken else 0.0)

    @property
    def batches_in_epoch(self) -> int:
        return len(self._plan()) + self._taken_earlier

    @property
    def _taken_earlier(self) -> int:
        return sum(int(stage["taken"]) for stage in self._earlier_stages)

    def peek(self, count: int) -> list[PlannedBatch]:
        plan = self._plan()
        indices = range(self._taken, min(self._taken + count, len(plan)))
        return [self._batch(plan[index], self._taken_earlier + index) for index in indices]

    def take(self, count: int) -> list[PlannedBatch]:
        batches = self.peek(count)
        self._taken += len(batches)
        if self._taken == len(self._plan()):
            self.epoch, self._earlier_stages, self._taken, self._current = self.epoch + 1, [], 0, None
        return batches

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "stages": [*self._earlier_stages, {**self._settings, "taken": self._taken}]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stages = [stage for stage in state["stages"] if stage["taken"]]
        goes_on = bool(stages) and all(stages[-1][name] == value for name, value in self._settings.items())
        self._taken = stages.pop()["taken"] if goes_on else 0
        self.epoch, self._earlier_stages, self._current = state["epoch"], stages, None

    def _batch(self, examples: Integers, number: int) -> PlannedBatch:
        batch = _planned(examples, self._lengths, self._load)
        if not self._load_varied:
            return batch
        load = functools.partial(self._load_varied, examples, f"{self._settings['seed']}/{self.epoch}/{number}")
        return dataclasses.replace(batch, load=load, is_estimate=True)

    def _plan(self) -> Plan:
        if self._current is None:
            left = None
            for stage in self._earlier_stages:
                left = self._plan_stage(stage, left).examples_from(stage["taken"])
            self._current = self._plan_stage(self._settings, left)
        return self._current

    def _plan_stage(self, stage: Mapping[str, Any], examples: Integers | None) -> Plan:
        if examples is None and self._mix:
            examples = self._mix(stage["seed"], self.epoch)
        return shuffled_plan(self._lengths, OrderOptions(**stage["batches"]), stage["seed"], self.epoch, examples)


def sorted_batches(lengths: Lengths, load: Loader, options: BatchOptions) -> list[PlannedBatch]:
    plan = sorted_plan(lengths, options)
    return [_planned(plan[index], lengths, load) for index in range(len(plan))]


def _planned(examples: Integers, lengths: Lengths, load: Loader) -> PlannedBatch:
    return PlannedBatch(len(examples), int(lengths.counted[examples].sum()), functools.partial(load, examples))


def quotas_of(sizes: Sequence[int], weights: Sequence[float]) -> list[int]:
    """How many examples of each corpus an epoch has."""
    return [max(1, round(sum(sizes) * weight / sum(weights))) for weight in weights]


def mixed_examples(sizes: Sequence[int], weights: Sequence[float], seed: int, epoch: int) -> Integers:
    """One epoch from several corpora, about as large as all of them together. Each has the share that its weight gives.

    A corpus is repeated whole as often as fits into its share, and a random sample of it fills the rest.
    """
    random, parts = stable_rng(seed, epoch, 1), []
    for start, size, quota in zip(np.cumsum(sizes) - sizes, sizes, quotas_of(sizes, weights), strict=True):
        own = np.arange(start, start + size, dtype=np.min_scalar_type(sum(sizes)))
        passes, rest = divmod(quota, size)
        parts += [*[own] * passes, random.permutation(own)[:rest]]
    return np.concatenate(parts)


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
    #: As `ShuffledBatchLoader` takes it
    load_varied: Callable[[Integers, str], Batch] | None = None

    @property
    def quotas(self) -> list[int]:
        return quotas_of(self.sizes, self.weights) if self.weights else list(self.sizes)

    def of_block(self, number: int, count: int, seed: int, epoch: int) -> Integers:
        """Thousands of short runs from all over the corpus. They mix its domains, and are quick to read from a disk."""
        random = stable_rng(seed, epoch, 2)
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


class BlockBatchLoader:
    """A `BatchLoader`. Each block is a `ShuffledBatchLoader`, so a resume may change the seed or the batches here too.

    A corpus that fits into one block is planned whole. So is any corpus in a run whose state names no block size.
    """

    def __init__(self, examples: Examples, options: OrderOptions, seed: int) -> None:
        self._examples, self._options, self._seed = examples, options, seed
        self._block_size = BLOCK_SIZE if sum(examples.quotas) > BLOCK_SIZE else None
        #: The seed that divides the present epoch into blocks
        self._dividing_seed = seed
        self.epoch, self._number = 0, 0
        #: The present block and those that `peek` has looked into
        self._open: dict[int, ShuffledBatchLoader] = {}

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

    def _block(self, number: int) -> ShuffledBatchLoader:
        if number not in self._open:
            self._open[number] = self._part(number) if self._block_size else self._whole()
            self._open[number].epoch = self.epoch
        return self._open[number]

    def _whole(self) -> ShuffledBatchLoader:
        given = self._examples
        mix = functools.partial(mixed_examples, given.sizes, given.weights) if given.weights else None
        return ShuffledBatchLoader(
            given.lengths(slice(None)), given.load, self._options, self._seed, mix, given.load_varied
        )

    def _part(self, number: int) -> ShuffledBatchLoader:
        given, varied = self._examples, self._examples.load_varied
        own = given.of_block(number, self._count, self._dividing_seed, self.epoch)
        return ShuffledBatchLoader(
            given.lengths(own),
            lambda rows: given.load(own[rows]),
            self._options,
            self._seed * self._count + number,
            load_varied=(lambda rows, seed: varied(own[rows], seed)) if varied else None,
        )
