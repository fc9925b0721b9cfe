"""Sharing and cutting batches, against brute force."""

import itertools

import numpy as np
import pytest

from sockeye_like.core.protocols import PlannedBatch
from sockeye_like.training.cut import Cut


def random_cases(count):
    random = np.random.RandomState(0)
    for _ in range(count):
        rows, workers = random.randint(1, 13), random.randint(1, 6)
        widths = random.randint(1, random.choice([2, 4, 30]), rows).astype(np.uint8) + random.choice([0, 5])
        yield widths, workers, random.choice([None, *range(1, 80, 7)])


def fewest_rounds(widths, shares, limit):
    """Of all ways to cut the rows, widest first, into stretches."""
    ordered = sorted(widths.tolist(), reverse=True)

    def fits(stretch):
        return len(stretch) <= shares or -(-len(stretch) // shares) * stretch[0] <= (limit or np.inf)

    return next(
        len(cuts) + 1
        for count in range(len(ordered))
        for cuts in itertools.combinations(range(1, len(ordered)), count)
        if all(fits(ordered[start:end]) for start, end in itertools.pairwise([0, *cuts, len(ordered)]))
    )


def test_a_batch_is_cut_into_the_fewest_rounds_that_keep_to_the_limit():
    for widths, workers, limit in random_cases(400):
        rounds = Cut(workers, workers, limit).rounds(widths)
        parts = [rows for turn in rounds for rows in turn]
        assert sorted(np.concatenate(parts)) == list(range(len(widths)))
        assert all(len(rows) == 1 or len(rows) * int(widths[rows].max()) <= (limit or np.inf) for rows in parts)
        assert len(rounds) == fewest_rounds(widths, workers, limit)
        assert all(max(map(len, turn)) - min(map(len, turn)) <= 1 for turn in rounds)


@pytest.mark.parametrize("batches", [1, 2, 3, 7])
def test_all_workers_run_as_many_passes_and_each_row_counts_once(batches):
    for widths, workers, limit in random_cases(100):
        planned = [PlannedBatch(1, number + 1, widths[number % len(widths) :], list) for number in range(batches)]
        cut = Cut(workers, max(1, workers // batches), limit)
        everyone = [cut.passes(rank, planned, 10) for rank in range(workers)]
        real = [each for passes in everyone for each in passes if not each.is_dummy]
        assert len(set(map(len, everyone))) == 1 and len({each.seed for each in real}) == len(real)
        assert sorted((each.batch.count, row) for each in real for row in each.rows) == [
            (batch.count, row) for batch in planned for row in range(len(batch.widths))
        ]


def test_passes_are_even_and_rows_without_lengths_are_not_left_alone():
    sizes = [len(rows) for turn in Cut(limit=90).rounds(np.array([10] * 5 + [9] * 5)) for rows in turn]
    assert sizes == [5, 5]
    assert [[len(rows) for rows in turn] for turn in Cut(4, 4).rounds(np.ones(5, int))] == [[3, 2]]
