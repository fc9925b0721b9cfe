"""The report: a JSON file that is whole at every moment, and lines on the console."""

import collections
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import print_table

#: Its name and status, its figures, and perhaps a reason
Case = dict[str, Any]

_SPEED = "tokens_a_second"
_OURS = "sockeye_like"
_COLUMNS = {
    _SPEED: ("tokens a second", "{:,.0f}"),
    "times_plain_loop": ("times the plain loop", "{:.2f}"),
    "times_sockeye": ("times Sockeye", "{:.2f}"),
    "share_of_peak": ("share of the matrix peak", "{:.1%}"),
    "peak_memory_mb": ("peak MB", "{:,.0f}"),
    "kernels_an_update": ("kernels an update", "{:,}"),
}


class Report:
    def __init__(self, path: Path, names: Sequence[str], is_rehearsal: bool) -> None:
        self._path, self._is_rehearsal, self._start = path, is_rehearsal, time.monotonic()
        self._parts: dict[str, dict[str, Any]] = {name: {"status": "not run", "cases": []} for name in names}
        self._write()

    @property
    def has_passed(self) -> bool:
        return all(part["status"] in ("passed", "skipped") for part in self._parts.values())

    @property
    def gpu_memory_mb(self) -> int:
        """0 until a part has told."""
        cases = (case for part in self._parts.values() for case in part["cases"])
        return int(next((case["gpu_memory_mb"] for case in cases if "gpu_memory_mb" in case), 0))

    def status_of(self, name: str) -> str:
        return str(self._parts[name]["status"])

    def update(self, name: str, cases: list[Case]) -> None:
        if self._parts[name] != (part := {"status": "running", "cases": cases}):
            self._parts[name] = part
            self._write()

    def end(self, name: str, status: str, reason: str | None, seconds: float = 0.0) -> None:
        part = self._parts[name]
        part |= {"status": status, "seconds": round(seconds, 1)} | ({"reason": reason} if reason else {})
        self._compare_speeds()
        self._write()
        print(
            f"{name}: {status}, {len(part['cases'])} cases in {seconds:.0f} s. {_last_line(reason)}".strip(), flush=True
        )
        for case in part["cases"]:
            if case["status"] != "passed":
                print(f"  {case['name']}: {case['status']}. {_last_line(case.get('reason'))}".rstrip(), flush=True)

    def print_summary(self) -> None:
        rows = [
            [case["name"], *(form.format(case[key]) if key in case else "" for key, (_, form) in _COLUMNS.items())]
            for case in self._timed_cases()
        ]
        if rows:
            print_table(["case", *(title for title, _ in _COLUMNS.values())], rows)
        by_status = collections.defaultdict[str, list[str]](list)
        for name, part in self._parts.items():
            by_status[part["status"]].append(name)
        print(f"Passed: {len(by_status.pop('passed', []))} of {len(self._parts)} parts.")
        for status, names in by_status.items():
            print(f"{status.capitalize()}: {' '.join(names)}")
        if self._is_rehearsal:
            print("This was a rehearsal on the CPU. Its figures say nothing of a GPU.")
        print(f"The report is in {self._path}. --parts runs some parts again, and --minutes gives them more time.")

    def _timed_cases(self) -> list[Case]:
        return [case for part in self._parts.values() for case in part["cases"] if _SPEED in case]

    def _compare_speeds(self) -> None:
        cases = self._timed_cases()
        for ours in (case for case in cases if case["program"] == _OURS):
            for other in (case for case in cases if case["program"] != _OURS and case["work"] == ours["work"]):
                ours[f"times_{other['program']}"] = ours[_SPEED] / other[_SPEED]

    def _write(self) -> None:
        seconds = round(time.monotonic() - self._start)
        content = {"is_rehearsal": self._is_rehearsal, "seconds": seconds, "parts": self._parts}
        unfinished = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        unfinished.write_text(json.dumps(content, indent=1) + "\n")
        unfinished.replace(self._path)


def _last_line(text: str | None) -> str:
    return (text or "").strip().rpartition("\n")[2]
