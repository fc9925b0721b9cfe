"""``metrics``, in Sockeye's format, and ``metrics.csv``."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.core.errors import UserError
from sockeye_like.runtime.files import write_file
from sockeye_like.training.checkpoint.history import Row

_WORDS = {"True": True, "False": False, "None": None, "nan": None}


def write_metrics(folder: Path, rows: Sequence[Row]) -> None:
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
    """The rows of the checkpoints that have weights, which one that diverged has not."""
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
