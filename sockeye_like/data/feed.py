"""The batches of one epoch after another, and finding the place again on a resume."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sockeye_like.config.data import BatchOptions, OrderOptions
from sockeye_like.config.options import plain_values
from sockeye_like.core.protocols import Batch, PlannedBatch
from sockeye_like.data.corpus import Integers
from sockeye_like.data.plan import Lengths, Plan, lasting_random, shuffled_plan, sorted_plan

Loader = Callable[[Integers], Batch]


class ShuffledFeed:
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
    random, parts = lasting_random(seed, epoch, 1), []
    for start, size, quota in zip(np.cumsum(sizes) - sizes, sizes, quotas_of(sizes, weights), strict=True):
        own = np.arange(start, start + size, dtype=np.min_scalar_type(sum(sizes)))
        passes, rest = divmod(quota, size)
        parts += [*[own] * passes, random.permutation(own)[:rest]]
    return np.concatenate(parts)
