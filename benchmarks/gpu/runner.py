"""Runs each part in a process of its own, under a time limit. It does not import torch, which may be what hangs."""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.gpu.forking import Forked
from benchmarks.gpu.report import Case, Report
from benchmarks.harness import ROOT, SOCKEYE_VERSION, peer_folder
from sockeye_like.core.errors import UserError
from sockeye_like.core.extras import refuse_old_version

CASES_NAME = "cases.jsonl"
_PEER = peer_folder("sockeye", SOCKEYE_VERSION)
#: Of the GPU, for a part that runs beside others
_MEGABYTES_A_PART = 2048
_HOPEFUL = ("not run", "running", "passed")
_SECONDS_TO_END = 5
_CHARACTERS_KEPT = 4000


@dataclass(frozen=True)
class Part:
    name: str
    #: As ``module:function``, in this package unless the module's name has a dot. It gets a `Bench` and `arguments`.
    function: str
    arguments: tuple[str, ...] = ()
    seconds: float = 90
    #: Libraries that not every checkout has
    needs: tuple[str, ...] = ()
    #: Whether no other part may run beside it
    is_alone: bool = False
    #: Whether the others are pointless if it does not pass
    is_essential: bool = False
    #: Whether it starts with torch already imported, as suits a rehearsal
    is_forked: bool = False


def run_parts(parts: Sequence[Part], folder: Path, report: Report, seconds: float, use_cpu: bool) -> None:
    """In their order. Those that time nothing run side by side, and in a rehearsal all do."""
    deadline, cores = time.monotonic() + seconds - _SECONDS_TO_END, len(os.sched_getaffinity(0))

    def places_of(part: Part, places: int) -> int:
        return places if part.is_essential or (part.is_alone and not use_cpu) else 1

    waiting, running = list(parts), list[_Process]()
    try:
        while running or (waiting and time.monotonic() < deadline):
            if any(report.status_of(part.name) not in _HOPEFUL for part in parts if part.is_essential):
                return
            places = cores if use_cpu else max(1, min(cores, report.gpu_memory_mb // _MEGABYTES_A_PART))
            taken = sum(places_of(process.part, places) for process in running)
            if waiting and time.monotonic() < deadline and taken + places_of(waiting[0], places) <= places:
                part = waiting.pop(0)
                if reason := missing_libraries(part.needs):
                    report.end(part.name, "skipped", reason)
                else:
                    threads = cores * places_of(part, places) // places
                    running.append(_Process(part, folder / part.name, deadline, threads, use_cpu))
                continue
            time.sleep(0.1)
            running = [process for process in running if process.report_to(report)]
    finally:
        for process in running:
            process.kill()


def missing_libraries(names: Sequence[str]) -> str | None:
    missing = [name for name in names if not (importlib.util.find_spec(name) or (_PEER / name).is_dir())]
    reasons = [f"Not installed: {', '.join(missing)}."] * bool(missing)
    for name in names:
        try:
            refuse_old_version(name, "It")
        except UserError as error:
            reasons.append(str(error))
    return " ".join(reasons) or None


class _Process:
    def __init__(self, part: Part, folder: Path, deadline: float, threads: int, use_cpu: bool) -> None:
        self.part, self._folder, self._start = part, folder, time.monotonic()
        self._deadline = min(deadline, self._start + part.seconds)
        folder.mkdir()
        (folder / CASES_NAME).touch()
        paths = [ROOT, os.environ.get("PYTHONPATH"), _PEER]
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            "OMP_NUM_THREADS": str(threads),
            "TORCHINDUCTOR_COMPILE_THREADS": str(max(2, threads)),
            "HF_HUB_OFFLINE": "1",
            "XDG_CACHE_HOME": str(folder / "cache"),
        }
        words = [folder, "cpu" if use_cpu else "gpu", self._deadline, part.function, *part.arguments]
        self._process: Forked | subprocess.Popen[bytes]
        if part.is_forked:
            self._process = Forked(list(map(str, words)), variables, folder / "output")
            return
        with (folder / "output").open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.gpu.bench", *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=ROOT,
                env=os.environ | variables,
            )

    def report_to(self, report: Report) -> bool:
        """Returns whether it still runs."""
        status, name = self._process.poll(), self.part.name
        lines = (self._folder / CASES_NAME).read_text().split("\n")[:-1]
        # A case has one line when it begins, and one when it ends.
        cases: list[Case] = list({case["name"]: case for case in map(json.loads, lines)}.values())
        if status is None and time.monotonic() < self._deadline:
            report.update(name, cases)
            return True
        self.kill()
        seconds = time.monotonic() - self._start
        report.update(name, cases)
        if status == 0:
            seen = {case["status"] for case in cases}
            report.end(
                name, next((one for one in ("failed", "passed", "skipped") if one in seen), "failed"), None, seconds
            )
        else:
            output = (self._folder / "output").read_text(errors="replace")[-_CHARACTERS_KEPT:]
            report.end(name, "timed out" if status is None else "crashed", f"Exit status: {status}\n{output}", seconds)
        # The weights of large models would fill a small disk.
        shutil.rmtree(self._folder, ignore_errors=True)
        return False

    def kill(self) -> None:
        """With its descendants: torchrun puts its workers into sessions of their own."""
        if self._process.poll() is not None:
            return
        for process in [*psutil.Process(self._process.pid).children(recursive=True), self._process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        # A process that is stuck in the GPU's driver may never end.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
