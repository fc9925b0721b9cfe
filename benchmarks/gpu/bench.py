"""What a part is given: the device, a folder, and a record of its cases. The runner starts this module."""

import atexit
import contextlib
import faulthandler
import functools
import gc
import importlib
import itertools
import json
import math
import os
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu.report import Case
from benchmarks.gpu.runner import CASES_NAME
from sockeye_like.device.devices import choose_device, has_bfloat16
from sockeye_like.device.options import DeviceOptions
from sockeye_like.training.proving import switch_on
from sockeye_like.training.tracing.compiled import Compiled, Mode


class Skip(Exception):
    """This machine cannot run the case."""


class Bench:
    def __init__(self, folder: Path, is_rehearsal: bool) -> None:
        self.folder, self.is_rehearsal = folder, is_rehearsal
        self._numbers = itertools.count()

    @functools.cached_property
    def device(self) -> torch.device:
        return choose_device(DeviceOptions(use_cpu=self.is_rehearsal))

    @property
    def runs_bfloat16(self) -> bool:
        """Any CPU can emulate it."""
        return self.is_rehearsal or has_bfloat16(self.device)

    def require_type(self, name: str | None) -> None:
        if name == "bfloat16" and not self.runs_bfloat16:
            raise Skip("This GPU has no bfloat16.")

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """A run whose compiled model or CUDA graphs give way fails, with the reason in its log."""

        def insisting(compiled: Compiled, *arguments: Any) -> None:
            switch_on(compiled, *arguments)
            if compiled.mode is not (Mode.GRAPHED if compiled.can_graph else Mode.COMPILED):
                raise AssertionError(f"--execution compile has given way, and the model is {compiled.description}.")

        # On a CPU, Inductor would spend minutes on C++ that no GPU runs.
        stance = torch.compiler.set_stance(force_backend="eager") if self.is_rehearsal else contextlib.nullcontext()
        with stance, mock.patch("sockeye_like.training.step.switch_on", insisting):
            yield

    def new_folder(self) -> Path:
        """It does not exist yet."""
        return self.folder / str(next(self._numbers))

    @contextlib.contextmanager
    def case(self, name: str) -> Iterator[dict[str, Any]]:
        """Gives a dictionary for its figures. An exception fails the case, and the part goes on."""
        figures: dict[str, Any] = {}
        start, outcome = time.perf_counter(), {"status": "passed"}
        self._record({"name": name, "status": "unfinished"})
        try:
            yield figures
        except Skip as reason:
            outcome = {"status": "skipped", "reason": str(reason)}
        except Exception as error:
            outcome = {"status": "failed", "reason": traceback.format_exc()}
            if library := _missing_library(error):
                outcome = {"status": "skipped", "reason": f"{library} is not installed."}
        # JSON has no NaN.
        figures = {
            key: str(one) if isinstance(one, float) and not math.isfinite(one) else one for key, one in figures.items()
        }
        self._record({"name": name, **outcome, "seconds": round(time.perf_counter() - start, 1), **figures})

    def _record(self, case: Case) -> None:
        with (self.folder / CASES_NAME).open("a") as file:
            print(json.dumps(case), file=file)


def require_at_most(figures: dict[str, Any], name: str, value: float, limit: float) -> None:
    figures[name] = value
    if not value <= limit:
        raise AssertionError(f"{name} is {value:.3g}, and may be at most {limit:g}")


def _missing_library(error: Exception) -> str | None:
    """Any that a part has not named among its needs, as where a checkout runs without having been installed."""
    return error.name if isinstance(error, ModuleNotFoundError) and "." not in (error.name or ".") else None


def without_plots() -> None:
    """For the rest of this process. Drawing training.png takes longer than most of these runs."""
    mock.patch("sockeye_like.training.reporting.charts.draw_plot").start()


def main(folder: str, device: str, deadline: str, function: str, *arguments: str) -> None:
    # The runner keeps the end of the output, which so shows where a part has crashed or hung.
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(0.1, float(deadline) - time.monotonic() - 2))
    bench, (module, _, name) = Bench(Path(folder), device == "cpu"), function.partition(":")
    # Collecting garbage among the millions of objects that imports bring takes much of a short part's time.
    atexit.register(gc.freeze)
    if bench.is_rehearsal:
        gc.set_threshold(100_000)
        gc.freeze()
        # Otherwise gloo's threads, as they wake up, displace the very thread whose lock they then spin on.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        without_plots()
        getattr(importlib.import_module(module if "." in module else f"benchmarks.gpu.{module}"), name)(
            bench, *arguments
        )
    except ModuleNotFoundError:
        with bench.case("the rest"):
            raise
    except SystemExit as error:
        # With a status of 0, the cases that never ran would go unnoticed.
        raise RuntimeError("The part has exited before its end.") from error


if __name__ == "__main__":
    # Under its own name, or the parts would import a second copy with another `Skip`.
    importlib.import_module("benchmarks.gpu.bench").main(*sys.argv[1:])
