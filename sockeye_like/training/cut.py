"""How the batches of an update are shared among the workers, and cut into passes. Every worker works it out alike."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.protocols import Batch, PlannedBatch

Integers = NDArray[np.integer]


@dataclass(frozen=True)
class Pass:
    """The rows of a batch that go forward and backward together."""

    batch: PlannedBatch
    rows: Integers
    #: What seeds its dropout. For a whole batch that is its number in the run, whichever worker has it.
    seed: int | str = "trial"
    #: Whether it counts for nothing, and runs only so that this worker takes part in each collective
    is_dummy: bool = False

    @classmethod
    def of_widest(cls, batch: PlannedBatch, count: int) -> "Pass":
        return cls(batch, np.sort(_widest_first(batch.widths)[:count]))

    @property
    def width(self) -> int:
        return int(self.batch.widths[self.rows].max())

    @property
    def size(self) -> int:
        """Its positions, with padding."""
        return len(self.rows) * self.width

    def load(self) -> Batch:
        return self.batch.load_rows(self.rows)


@dataclass(frozen=True)
class Cut:
    workers: int = 1
    #: How many workers share each batch
    shares: int = 1
    #: The largest size of a pass. A row that is wider than this goes alone.
    limit: int | None = None

    @property
    def teams(self) -> int:
        """The groups of workers that take batches in turn."""
        return self.workers // self.shares

    def rounds(self, widths: Integers) -> list[list[Integers]]:
        """The fewest rounds that keep to the limit, as even as can be. Each has the rows of up to `shares` passes."""
        count, widest = len(widths), int(widths.max())
        if self.shares == 1 and (self.limit is None or count * widest <= self.limit):
            return [[np.arange(count)]]
        if widest == widths.min():
            return self._in_order(count, widest)
        order = _widest_first(widths)
        ordered = widths[order]

        def starts(limit: int) -> list[int]:
            found = [0]
            while (start := found[-1] + self.shares * max(1, limit // int(ordered[found[-1]]))) < count:
                found.append(start)
            return found

        limit = min(count * widest, self.limit or count * widest)
        if (fewest := len(starts(limit))) > 1:
            limit = bisect.bisect_left(range(limit), True, key=lambda smaller: len(starts(smaller)) <= fewest)
        # Dealing a round's rows out like cards gives every worker the same load.
        return [
            [np.sort(rows[share :: self.shares]) for share in range(min(self.shares, len(rows)))]
            for rows in np.split(order, starts(limit)[1:])
        ]

    def rows_of(self, rank: int, widths: Integers) -> list[Integers]:
        """A worker's passes over one batch of its team."""
        share = rank % self.shares
        return [passes[share] for passes in self.rounds(widths) if share < len(passes)]

    def passes(self, rank: int, batches: Sequence[PlannedBatch], first_number: int) -> list[Pass]:
        """A worker's passes of one update. All have as many, since those that are short begin with dummy passes."""
        (team, share), rounds = divmod(rank, self.shares), [self.rounds(batch.widths) for batch in batches]

        def planned(index: int, turn: int, share: int, is_dummy: bool = False) -> Pass:
            batch, rows, number = batches[index], rounds[index][turn][share], first_number + index
            return Pass(batch, rows, number if len(rows) == len(batch.widths) else f"{number}.{turn}.{share}", is_dummy)

        local = [
            planned(index, turn, share)
            for index in (range(team, len(batches), self.teams) if team < self.teams else ())
            for turn, passes in enumerate(rounds[index])
            if share < len(passes)
        ]
        most = max(sum(map(len, rounds[other :: self.teams])) for other in range(self.teams))
        # It has training data, because a user's SyncBatchNorm cannot be told to ignore it.
        smallest = min(range(len(batches)), key=lambda index: batches[index].count)
        return [planned(smallest, len(rounds[smallest]) - 1, 0, is_dummy=True)] * (most - len(local)) + local

    def _in_order(self, count: int, width: int) -> list[list[Integers]]:
        most = max(1, self.limit // width) if self.limit else count
        needed = -(-count // most)
        # Rows without a length may be those of a user's batch normalization, which cannot train on a single one.
        possible = count // 2 if width == 1 else count
        number = max(needed, min(possible, needed + -needed % self.shares))
        parts = list[Integers](np.array_split(np.arange(count), number))
        return [parts[start : start + self.shares] for start in range(0, len(parts), self.shares)]


def _widest_first(widths: Integers) -> Integers:
    return np.argsort(-widths.astype(np.int64), kind="stable")
