"""Cutting examples into batches. A plan is a function of the lengths, the settings, the seed and the epoch."""

from dataclasses import dataclass

import numpy as np

from sockeye_like.config.data import BatchOptions
from sockeye_like.data.corpus import Integers


@dataclass(frozen=True)
class Lengths:
    """Two numbers for each example."""

    #: Its widest side, by which examples are grouped and which padding fills up
    padded: Integers
    #: What its loss counts
    counted: Integers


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
    """Shortest first. Examples of one length keep their order."""
    examples = _all_examples(lengths) if examples is None else examples
    examples = examples[np.argsort(lengths.padded[examples], kind="stable")]
    if options.batch_type == "sentence":
        ends = [*range(options.batch_size, len(examples), options.batch_size), len(examples)]
    elif options.batch_type == "word":
        ends = _ends_near_budget(lengths.counted[examples], options)
    else:
        ends = _ends_within_budget(lengths.padded[examples], options)
    return Plan(examples, np.column_stack(([0, *ends[:-1]], ends)))


def shuffled_plan(
    lengths: Lengths, options: BatchOptions, seed: int, epoch: int, examples: Integers | None = None
) -> Plan:
    # RandomState is the generator whose streams NumPy promises never to change, and a resume depends on them.
    random = np.random.RandomState(np.random.SeedSequence([seed, epoch]).generate_state(4))
    examples = _all_examples(lengths) if examples is None else examples.copy()
    random.shuffle(examples)
    plan = sorted_plan(lengths, options, examples)
    if epoch < options.shortest_first_epochs:
        return plan
    return Plan(plan.examples, plan.spans[random.permutation(len(plan))])


def _all_examples(lengths: Lengths) -> Integers:
    return np.arange(len(lengths.padded), dtype=np.min_scalar_type(len(lengths.padded)))


def _ends_near_budget(counted: Integers, options: BatchOptions) -> list[int]:
    multiple = options.batch_sentences_multiple_of
    totals = np.cumsum(counted, dtype=np.int64)
    ends, end = [], 0
    while end < len(counted):
        rows = int(totals.searchsorted((totals[end - 1] if end else 0) + options.batch_size, "right")) - end
        if end + rows < len(counted):
            rows = multiple * max(1, round(rows / multiple))
        end = min(end + rows, len(counted))
        ends.append(end)
    return ends


def _ends_within_budget(padded: Integers, options: BatchOptions) -> list[int]:
    multiple = options.batch_sentences_multiple_of
    ends, end = [], 0
    while end < len(padded):
        widths = padded[end : end + options.batch_size // int(padded[end])]
        rows = max(1, int((widths * np.arange(1, len(widths) + 1) <= options.batch_size).sum()))
        if rows > multiple and end + rows < len(padded):
            rows -= rows % multiple
        end += rows
        ends.append(end)
    return ends
