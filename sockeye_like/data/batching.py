"""Cutting examples into batches, one epoch after another, and finding the place again on a resume."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sockeye_like.config.options import plain_values
from sockeye_like.core.protocols import Batch, PlannedBatch
from sockeye_like.data.corpus import Integers
from sockeye_like.data.options import BatchOptions, OrderOptions
from sockeye_like.storage.migrations import migrate_batch_position


@dataclass(frozen=True)
class Lengths:
    """The lengths of each example that planning goes by."""

    #: Its widest side, by which examples are grouped and which padding fills up
    padded: Integers
    #: The tokens that its loss counts
    counted: Integers
    #: What to group examples by, in place of `padded`
    sort_key: Integers | None = None


@dataclass(frozen=True)
class Plan:
    #: Example indices, the batches laid end to end
    examples: Integers
    #: (batches, 2): where each batch begins and ends in `examples`, in the order of use
    spans: Integers

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> Integers:
        start, end = self.spans[index]
        return self.examples[start:end]

    def examples_from(self, index: int) -> Integers:
        """The examples of batch `index` and of all later ones."""
        return np.concatenate([self[later] for later in range(index, len(self))])


def sorted_plan(lengths: Lengths, options: BatchOptions, examples: Integers | None = None) -> Plan:
    """Batches from short to long. Examples of one length keep their order."""
    examples = _all_examples(lengths) if examples is None else examples
    key = lengths.padded if lengths.sort_key is None else lengths.sort_key
    return _cut(lengths, options, examples[np.argsort(key[examples], kind="stable")])


def key_of_both_sides(source: Integers, target: Integers) -> Integers:
    """A sort key that pads neither side much: bands of target lengths, with the source's rising and falling."""
    # The fewer the pairs, the wider a band must be to fill several batches.
    width, band = int(source.max()) + 1, max(1, round((20_000 / len(source)) ** 0.5))
    bands = target.astype(np.min_scalar_type((int(target.max()) + band) * width)) // band
    return np.asarray(bands * width + np.where(bands % 2, width - 1 - source, source))


def stable_rng(*keys: int) -> np.random.RandomState:
    """The generator whose streams NumPy promises never to change. A resume depends on them."""
    return np.random.RandomState(np.random.SeedSequence(keys).generate_state(4))


def shuffled_plan(
    lengths: Lengths, options: OrderOptions, seed: int, epoch: int, examples: Integers | None = None
) -> Plan:
    random = stable_rng(seed, epoch)
    examples = _all_examples(lengths) if examples is None else examples.copy()
    random.shuffle(examples)
    order = "shortest-first" if epoch < options.shortest_first_epochs else options.batch_order
    is_mixed = order in ("random", "packed")
    plan = _cut(lengths, options, examples) if is_mixed else sorted_plan(lengths, options, examples)
    if order == "shuffled":
        return Plan(plan.examples, plan.spans[random.permutation(len(plan))])
    return Plan(plan.examples, plan.spans[::-1]) if order == "longest-first" else plan


def _cut(lengths: Lengths, options: BatchOptions, examples: Integers) -> Plan:
    most = options.batch_max_sentences or len(examples)
    if options.batch_type == "sentence":
        size = min(options.batch_size, most)
        ends = [*range(size, len(examples), size), len(examples)]
    elif options.batch_type == "word":
        ends = _ends_near_budget(lengths.counted[examples], options, most)
    else:
        ends = _ends_within_budget(lengths.padded[examples], options, most)
    return Plan(examples, np.column_stack(([0, *ends[:-1]], ends)))


def _all_examples(lengths: Lengths) -> Integers:
    return np.arange(len(lengths.padded), dtype=np.min_scalar_type(len(lengths.padded)))


def _ends_near_budget(counted: Integers, options: BatchOptions, most: int) -> list[int]:
    multiple = options.batch_sentences_multiple_of
    totals = np.cumsum(counted, dtype=np.int64)
    ends, end = [], 0
    while end < len(counted):
        rows = int(totals.searchsorted((totals[end - 1] if end else 0) + options.batch_size, "right")) - end
        if end + rows < len(counted):
            rows = multiple * max(1, round(rows / multiple))
        end = min(end + min(rows, most), len(counted))
        ends.append(end)
    return ends


def _ends_within_budget(padded: Integers, options: BatchOptions, most: int) -> list[int]:
    multiple = options.batch_sentences_multiple_of
    ends, end = [], 0
    while end < len(padded):
        widths = np.maximum.accumulate(padded[end : end + min(most, options.batch_size // int(padded[end]))])
        rows = max(1, int((widths * np.arange(1, len(widths) + 1) <= options.batch_size).sum()))
        if rows > multiple and end + rows < len(padded):
            rows -= rows % multiple
        end += rows
        ends.append(end)
    return ends


#: The examples that are planned at once. That takes about half a second and 100 MB.
BLOCK_SIZE = 2**21

Loader = Callable[[Integers], Batch]


class Layout(NamedTuple):
    """The rows that some examples become. Each row is the same, whichever others are loaded with it."""

    #: None where each example is a row of its usual length
    widths: Integers | None
    load_rows: Callable[[Any], Batch]


#: Also takes a seed, by which it augments the examples. With None it leaves them as they are.
LayingOut = Callable[[Integers, str | None], Layout]
#: How often the largest batch is laid out, since augmentation may add rows to it or widen them
_LAYOUTS_TRIED = 100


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
        lay_out: LayingOut | None = None,
        has_random_sizes: bool = False,
    ) -> None:
        """`mix` gives the examples of a seed and an epoch. `lay_out` takes the place of `load`."""
        self._mix, self._lay_out, self._has_random_sizes = mix, lay_out, has_random_sizes
        self._lengths = lengths
        self._load = load
        self._settings = {"seed": seed, "batches": plain_values(options)}
        self.epoch = 0
        self._earlier_stages: list[dict[str, Any]] = []
        self._taken = 0
        self._current: Plan | None = None
        #: The batches of the plan that have been peeked at, by index. Laying one out takes time.
        self._ahead: dict[int, PlannedBatch] = {}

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
        for index in indices:
            if index not in self._ahead:
                self._ahead[index] = self._batch(plan[index], self._taken_earlier + index)
        return [self._ahead[index] for index in indices]

    def take(self, count: int) -> list[PlannedBatch]:
        batches = self.peek(count)
        self._taken += len(batches)
        self._ahead = {index: batch for index, batch in self._ahead.items() if index >= self._taken}
        if self._taken == len(self._plan()):
            self.epoch, self._earlier_stages, self._taken, self._current = self.epoch + 1, [], 0, None
        return batches

    def largest(self) -> list[PlannedBatch]:
        """The one with the most positions, and the one whose attention is largest."""
        plan = self._plan()
        starts, ends = plan.spans[np.argsort(plan.spans[:, 0])].T
        widths = np.maximum.reduceat(self._lengths.padded[plan.examples], starts).astype(np.float64)
        found = dict.fromkeys(int(np.argmax((ends - starts) * widths**power)) for power in (1, 2))
        seeds = range(_LAYOUTS_TRIED if self._has_random_sizes else 1)
        return [
            max(
                (self._batch(plan.examples[starts[index] : ends[index]], seed) for seed in seeds),
                key=lambda batch: len(batch.widths) * int(batch.widths.max()),
            )
            for index in found
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "stages": [*self._earlier_stages, {**self._settings, "taken": self._taken}]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stages = [stage for stage in state["stages"] if stage["taken"]]
        goes_on = bool(stages) and all(stages[-1][name] == value for name, value in self._settings.items())
        self._taken = stages.pop()["taken"] if goes_on else 0
        self.epoch, self._earlier_stages, self._current = state["epoch"], stages, None

    def _batch(self, examples: Integers, number: int) -> PlannedBatch:
        seed = f"{self._settings['seed']}/{self.epoch}/{number}"
        return _planned(examples, self._lengths, self._load, self._lay_out(examples, seed) if self._lay_out else None)

    def _plan(self) -> Plan:
        if self._current is None:
            left = None
            for stage in self._earlier_stages:
                left = self._plan_stage(stage, left).examples_from(stage["taken"])
            self._current, self._ahead = self._plan_stage(self._settings, left), {}
        return self._current

    def _plan_stage(self, stage: Mapping[str, Any], examples: Integers | None) -> Plan:
        if examples is None and self._mix:
            examples = self._mix(stage["seed"], self.epoch)
        return shuffled_plan(self._lengths, OrderOptions(**stage["batches"]), stage["seed"], self.epoch, examples)


@dataclass(frozen=True)
class Examples:
    """The examples of several corpora, numbered consecutively."""

    sizes: Sequence[int]
    #: Each corpus's share of an epoch. Without them, each example comes once.
    weights: Sequence[float]
    lengths: Callable[[Integers | slice], Lengths]
    load: Loader
    lay_out: LayingOut | None = None

    @property
    def quotas(self) -> list[int]:
        """How many examples of each corpus an epoch has. Together they are about as many as all corpora hold."""
        if not self.weights:
            return list(self.sizes)
        return [max(1, round(sum(self.sizes) * weight / sum(self.weights))) for weight in self.weights]

    def mixed(self, seed: int, epoch: int) -> Integers:
        """A whole epoch. A corpus is repeated as often as fits into its quota, and a random sample fills the rest."""
        random, sizes, parts = stable_rng(seed, epoch, 1), self.sizes, []
        for start, size, quota in zip(np.cumsum(sizes) - sizes, sizes, self.quotas, strict=True):
            indices = np.arange(start, start + size, dtype=np.min_scalar_type(sum(sizes)))
            passes, rest = divmod(quota, size)
            parts += [*[indices] * passes, random.permutation(indices)[:rest]]
        return np.concatenate(parts)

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
            offsets, rest = places[(places >= first_place) & (places < first_place + quota)] - first_place, quota % size
            sampled = random.randint(size) + (offsets * (size / max(1, rest))).astype(np.int64)
            parts.append(first_example + np.where(offsets < rest, sampled, offsets) % size)
            first_place, first_example = first_place + quota, first_example + size
        return np.concatenate(parts)


class BlockBatchLoader:
    """A `BatchLoader` that plans a large corpus one block at a time, and one that fits into a block whole.

    Each block is a `ShuffledBatchLoader`, so a resume may change the seed or the batch size here too.
    """

    def __init__(self, examples: Examples, options: OrderOptions, seed: int) -> None:
        self._examples, self._options, self._seed = examples, options, seed
        #: None while an epoch is planned whole. Once it is set, a run keeps it.
        self._block_size: int | None = None
        self._start_epoch(0)

    @property
    def epochs_done(self) -> float:
        done = self._block(self._number).epochs_done
        return done if self._count == 1 else self.epoch + (self._number + done - self.epoch) / self._count

    @property
    def batches_in_epoch(self) -> int:
        """With several blocks, this is an estimate from the present one."""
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
                self._start_epoch(epoch + 1)
        return batches

    def largest(self) -> list[PlannedBatch]:
        """A block is a sample of millions of examples, so the present one stands for all."""
        return self._block(self._number).largest()

    def state_dict(self) -> dict[str, Any]:
        block = {"size": self._block_size, "seed": self._dividing_seed, "number": self._number}
        return self._block(self._number).state_dict() | {"block": block if self._block_size else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start_epoch(state["epoch"])
        if block := migrate_batch_position(state)["block"]:
            self._block_size, self._dividing_seed, self._number = block["size"], block["seed"], block["number"]
        elif any(stage["taken"] for stage in state["stages"]):
            # An epoch ends as it was planned, so that no example is repeated or skipped.
            self._block_size = None
        self._block(self._number).load_state_dict(state)

    def _start_epoch(self, epoch: int) -> None:
        self.epoch, self._number = epoch, 0
        #: The seed that divides the present epoch into blocks
        self._dividing_seed = self._seed
        #: The present block and those that `peek` has looked into
        self._open: dict[int, ShuffledBatchLoader] = {}
        if not self._block_size and sum(self._examples.quotas) > BLOCK_SIZE:
            self._block_size = BLOCK_SIZE

    @property
    def _count(self) -> int:
        return -(-sum(self._examples.quotas) // self._block_size) if self._block_size else 1

    def _block(self, number: int) -> ShuffledBatchLoader:
        if number not in self._open:
            self._open[number] = self._part(number) if self._block_size else self._whole()
            self._open[number].epoch = self.epoch
        return self._open[number]

    def _whole(self) -> ShuffledBatchLoader:
        examples = self._examples
        lengths, mix = examples.lengths(slice(None)), examples.mixed if examples.weights else None
        return ShuffledBatchLoader(lengths, examples.load, self._options, self._seed, mix, examples.lay_out)

    def _part(self, number: int) -> ShuffledBatchLoader:
        examples, lay_out = self._examples, self._examples.lay_out
        indices = examples.of_block(number, self._count, self._dividing_seed, self.epoch)
        return ShuffledBatchLoader(
            examples.lengths(indices),
            lambda rows: examples.load(indices[rows]),
            self._options,
            self._seed * self._count + number,
            lay_out=(lambda rows, seed: lay_out(indices[rows], seed)) if lay_out else None,
        )


def sorted_batches(
    lengths: Lengths, load: Loader, options: BatchOptions, lay_out: LayingOut | None = None
) -> list[PlannedBatch]:
    plan = sorted_plan(lengths, options)
    batches = map(plan.__getitem__, range(len(plan)))
    return [_planned(examples, lengths, load, lay_out(examples, None) if lay_out else None) for examples in batches]


def _planned(examples: Integers, lengths: Lengths, load: Loader, layout: Layout | None) -> PlannedBatch:
    widths, load_rows = layout or Layout(None, lambda rows: load(examples[rows]))
    count = int(lengths.counted[examples].sum())
    return PlannedBatch(len(examples), count, lengths.padded[examples] if widths is None else widths, load_rows)
