"""The metrics of the checkpoints so far: how checkpoints rank by them, and the files that hold them."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sockeye_like.core.errors import UserError
from sockeye_like.storage.files import write_file

#: One checkpoint's line of the metrics file. A score that could not be had is None.
Row = dict[str, Any]

_WORDS = {"True": True, "False": False, "None": None, "nan": None}


def loss_name(row: Row) -> str:
    """The built-in tasks report their loss as perplexity."""
    return "loss" if "loss-val" in row or "loss-train" in row else "perplexity"


@dataclass(frozen=True)
class MonitoredMetric:
    """A metric that ranks checkpoints."""

    name: str
    higher_is_better: bool

    def value(self, row: Row) -> float | None:
        return row.get(f"{self.name}-val")

    def scores(self, rows: Sequence[Row]) -> dict[int, float]:
        """By checkpoint, for those that have a value. The sign is such that a higher score is always better."""
        values = {number: self.value(row) for number, row in enumerate(rows, 1)}
        sign = 1 if self.higher_is_better else -1
        return {number: sign * value for number, value in values.items() if value is not None}

    def best(self, rows: Sequence[Row]) -> int:
        """The number of the earliest best checkpoint. While none has a score it is the latest, and without any 0."""
        scores = self.scores(rows)
        return max(scores, key=scores.__getitem__, default=len(rows))

    def top(self, rows: Sequence[Row], count: int, strategy: str) -> list[int]:
        scores = self.scores(rows)
        if strategy == "last":
            best = self.best(rows)
            return [number for number in reversed(scores) if number <= best][:count]
        lifespans = dict.fromkeys(scores, 0)
        if strategy == "lifespan":
            leader = None
            for number, score in scores.items():
                if leader is None or score > scores[leader]:
                    leader = number
                else:
                    lifespans[leader] += 1
        return sorted(scores, key=lambda number: (-lifespans[number], -scores[number]))[:count]


@dataclass
class History:
    #: The scheduled checkpoints. Only these count for early stopping and for the learning rate.
    rows: list[Row] = field(default_factory=list)
    #: An unscheduled checkpoint, made where a run stopped. After a resume, the next takes its place and number.
    provisional: Row | None = None

    @property
    def all_rows(self) -> list[Row]:
        return [*self.rows, self.provisional] if self.provisional else self.rows

    def add(self, row: Row, is_scheduled: bool) -> None:
        self.provisional = None if is_scheduled else row
        if is_scheduled:
            self.rows.append(row)

    def drop_newest(self) -> None:
        if self.provisional:
            self.provisional = None
        else:
            self.rows.pop()

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "provisional": self.provisional}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rows, self.provisional = state["rows"], state["provisional"]


def write_metrics(folder: Path, rows: Sequence[Row]) -> None:
    """Writes ``metrics``, in Sockeye's format, and ``metrics.csv``."""
    numbered = list(enumerate(rows, 1))
    lines = ["\t".join([str(number), *(f"{key}={row[key]}" for key in sorted(row))]) for number, row in numbered]
    write_file(folder / "metrics", "".join(f"{line}\n" for line in lines).encode())
    table = io.StringIO()
    keys = sorted({key for row in rows for key in row} - {"updates"})
    writer = csv.DictWriter(table, ["checkpoint", "updates", *keys], lineterminator="\n")
    writer.writeheader()
    writer.writerows({"checkpoint": number, **row} for number, row in numbered)
    write_file(folder / "metrics.csv", table.getvalue().encode())


def read_metrics(folder: Path) -> list[Row]:
    """A checkpoint that diverged has no weights, and gets an empty row."""
    path, rows = folder / "metrics", list[Row]()
    try:
        for line in path.read_text("utf-8-sig").strip().splitlines():
            number, *fields = line.strip().split("\t")
            if int(number) != len(rows) + 1:
                raise ValueError(number)
            pairs = (field.split("=") for field in fields)
            rows.append({key: _WORDS[value] if value in _WORDS else float(value) for key, value in pairs})
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give a model folder, or weight files.") from error
    except ValueError as error:
        raise UserError(f"{path}, line {len(rows) + 1}: not a line of a metrics file.") from error
    return [{} if row.get("diverged") else row for row in rows]
