"""The metrics of the checkpoints so far, and how checkpoints rank by them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

#: One checkpoint's line of the metrics file. A score that could not be had is None.
Row = dict[str, Any]


def loss_name(row: Row) -> str:
    """The built-in tasks report their loss as perplexity."""
    return "loss" if "loss-val" in row else "perplexity"


@dataclass(frozen=True)
class Criterion:
    name: str
    higher_is_better: bool

    def value(self, row: Row) -> float | None:
        return row.get(f"{self.name}-val")

    def merits(self, rows: Sequence[Row]) -> dict[int, float]:
        """For each checkpoint that has a score, in order, a number that is higher the better it is."""
        values = {number: self.value(row) for number, row in enumerate(rows, 1)}
        sign = 1 if self.higher_is_better else -1
        return {number: sign * value for number, value in values.items() if value is not None}

    def best(self, rows: Sequence[Row]) -> int:
        """The earliest of the best. While no checkpoint has a score the latest stands in, and with none it is 0."""
        merits = self.merits(rows)
        return max(merits, key=merits.__getitem__, default=len(rows))

    def top(self, rows: Sequence[Row], count: int, strategy: str) -> list[int]:
        merits = self.merits(rows)
        if strategy == "last":
            best = self.best(rows)
            return [number for number in reversed(merits) if number <= best][:count]
        lifespans = dict.fromkeys(merits, 0)
        if strategy == "lifespan":
            leader = None
            for number, merit in merits.items():
                if leader is None or merit > merits[leader]:
                    leader = number
                else:
                    lifespans[leader] += 1
        return sorted(merits, key=lambda number: (-lifespans[number], -merits[number]))[:count]


@dataclass
class History:
    #: The checkpoints on multiples of the interval. Only these decide anything.
    rows: list[Row] = field(default_factory=list)
    #: One made off that beat, at a limit. If the run goes on, the next checkpoint takes its place and its number.
    provisional: Row | None = None

    @property
    def all_rows(self) -> list[Row]:
        return [*self.rows, self.provisional] if self.provisional else self.rows

    def add(self, row: Row, on_beat: bool) -> None:
        self.provisional = None if on_beat else row
        if on_beat:
            self.rows.append(row)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "provisional": self.provisional}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rows, self.provisional = state["rows"], state["provisional"]
