"""Cutting examples into batches. A plan is a function of the lengths, the settings, the seed and the epoch."""

from dataclasses import dataclass

import numpy as np

from sockeye_like.data.corpus import Integers
from sockeye_like.data.options import BatchOptions, OrderOptions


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
    plan = _cut(lengths, options, examples) if order == "random" else sorted_plan(lengths, options, examples)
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
