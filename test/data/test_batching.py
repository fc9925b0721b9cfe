import json

import numpy as np
import pytest

from sockeye_like.data.batching import (
    Examples,
    Lengths,
    ShuffledBatchLoader,
    key_of_both_sides,
    shuffled_plan,
    sorted_plan,
)
from sockeye_like.data.options import BatchOptions, OrderOptions


def random_lengths(generator, count):
    source, target = generator.integers(2, generator.choice([4, 40, 250]), (2, count), dtype=np.uint8)
    return Lengths(np.maximum(source, target), target)


def loader_of(lengths, size=8, seed=1):
    return ShuffledBatchLoader(lengths, np.ndarray.tolist, OrderOptions(batch_type="sentence", batch_size=size), seed)


def take(batch_loader, times):
    return [batch.load() for _ in range(times) for batch in batch_loader.take(1)]


@pytest.mark.parametrize("batch_type", ["sentence", "word", "max-word"])
@pytest.mark.parametrize("seed", range(25))
def test_every_example_comes_once_and_within_budget(batch_type, seed):
    generator = np.random.default_rng(seed)
    count, multiple = int(generator.choice([1, 7, 255, 256, 900])), int(generator.choice([1, 8]))
    lengths = random_lengths(generator, count)
    size = int(generator.integers(1, 40) if batch_type == "sentence" else generator.integers(250, 2000))
    options = OrderOptions(batch_type=batch_type, batch_size=size, batch_sentences_multiple_of=multiple)
    batches = list(shuffled_plan(lengths, options, seed, epoch=0))
    assert sorted(np.concatenate(batches).tolist()) == list(range(count))
    if batch_type == "sentence":
        assert sorted(map(len, batches))[1:] == [size] * (len(batches) - 1) and max(map(len, batches)) <= size
        return
    assert sum(len(batch) > multiple and len(batch) % multiple > 0 for batch in batches) <= 1
    if batch_type == "max-word":
        assert all(len(batch) * int(lengths.padded[batch].max()) <= size for batch in batches)
    else:
        slack = multiple * int(lengths.counted.max())
        tokens = sorted(int(lengths.counted[batch].sum()) for batch in batches)
        assert tokens[-1] <= size + slack and all(count >= size - slack for count in tokens[1:])
        assert multiple > 1 or tokens[-1] <= size


def test_the_order_is_a_function_of_seed_and_epoch():
    lengths = random_lengths(np.random.default_rng(0), 80)
    two_epochs = take(loader_of(lengths), 20)
    assert two_epochs == take(loader_of(lengths), 20) != take(loader_of(lengths, seed=2), 20)
    assert two_epochs[:10] != two_epochs[10:]


def test_an_update_never_spans_two_epochs():
    batch_loader = loader_of(random_lengths(np.random.default_rng(0), 24))
    assert [(len(batch_loader.take(2)), batch_loader.epoch) for _ in range(4)] == [(2, 0), (1, 1), (2, 1), (1, 2)]


@pytest.mark.parametrize("stop", [0, 3, 10, 13])
def test_a_loader_resumes_where_it_stopped(stop):
    lengths = random_lengths(np.random.default_rng(0), 80)
    first, second = loader_of(lengths), loader_of(lengths)
    head = take(first, stop)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert head + take(second, 25 - stop) == take(loader_of(lengths), 25)


def test_new_settings_in_mid_epoch_neither_repeat_nor_skip_an_example():
    lengths = random_lengths(np.random.default_rng(0), 80)
    seen, state = [], loader_of(lengths).state_dict()
    for size, seed in [(8, 1), (5, 1), (5, 1), (5, 2), (8, 1)]:
        batch_loader = loader_of(lengths, size, seed)
        batch_loader.load_state_dict(state)
        seen += take(batch_loader, 2)
        state = batch_loader.state_dict()
    while batch_loader.epoch == 0:
        seen += take(batch_loader, 1)
    assert sorted(sum(seen, [])) == list(range(80))


@pytest.mark.parametrize("batch_type", ["sentence", "word", "max-word"])
@pytest.mark.parametrize("order", ["shuffled", "random", "shortest-first", "longest-first"])
def test_each_order_keeps_the_budget_and_the_cap(batch_type, order):
    padded = np.random.default_rng(0).integers(1, 30, 300)
    sizes = {"batch_size": 90, "batch_max_sentences": 11, "batch_sentences_multiple_of": 1}
    batches = list(
        shuffled_plan(Lengths(padded, padded), OrderOptions(batch_type=batch_type, batch_order=order, **sizes), 1, 0)
    )
    assert sorted(np.concatenate(batches)) == list(range(300)) and max(map(len, batches)) <= 11
    assert batch_type != "max-word" or all(len(batch) * padded[batch].max() <= 90 for batch in batches)
    widths = [padded[batch].max() for batch in batches]
    assert (widths == sorted(widths), widths == sorted(widths)[::-1]) == (
        order == "shortest-first",
        order == "longest-first",
    )
    assert (np.mean([np.ptp(padded[batch]) for batch in batches]) > 8) == (order == "random")


def test_corpora_are_drawn_by_weight_and_as_evenly_as_can_be():
    examples = Examples([90, 10], [3, 1], lengths=None, load=None)
    first, second = (np.bincount(examples.mixed(1, epoch), minlength=100) for epoch in (0, 1))
    assert (first[:90].sum(), first[90:].sum()) == (75, 25) and set(first[:90]) == {0, 1} and set(first[90:]) == {2, 3}
    assert (first != second).any()


def test_the_first_epochs_go_from_short_to_long():
    padded = np.random.default_rng(0).integers(1, 30, 200)
    options = OrderOptions(batch_size=8, batch_type="sentence", shortest_first_epochs=2)
    for epoch in range(3):
        order = shuffled_plan(Lengths(padded, padded), options, 1, epoch).examples_from(0)
        assert (padded[order].tolist() == sorted(padded)) == (epoch < 2)


@pytest.mark.parametrize("count", [1, 7, 30_000])
def test_grouping_by_both_sides_pads_less_than_by_the_longer_one(count):
    random = np.random.default_rng(0)
    source = random.integers(8, 200, count).astype(np.uint8)
    target = (source * random.uniform(0.7, 1.2, count)).astype(np.uint8)

    def positions(key):
        plan = sorted_plan(Lengths(np.maximum(source, target), target, key), BatchOptions(batch_size=1024))
        assert sorted(plan.examples) == list(range(count))
        return sum(len(rows) * (int(source[rows].max()) + int(target[rows].max())) for rows in plan)

    assert count < 100 or positions(key_of_both_sides(source, target)) < 0.95 * positions(None)
    assert positions(key_of_both_sides(source, target)) >= int(source.sum()) + int(target.sum())
