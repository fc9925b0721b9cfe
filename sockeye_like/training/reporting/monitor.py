"""Showing how updates go: a progress bar or log lines, each worker's timings, and its use of the machine."""

import logging
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm import tqdm

from sockeye_like.device import cuda
from sockeye_like.device.memory import peak_memory
from sockeye_like.process.logs import FILE_ONLY
from sockeye_like.storage.reports import GrowingFile
from sockeye_like.training.progress import Meter
from sockeye_like.training.reporting.trackers.group import Trackers
from sockeye_like.training.step import UpdateResult

logger = logging.getLogger(__name__)


class Monitor:
    def __init__(
        self,
        update: int,
        unit: str,
        interval: int,
        device: torch.device,
        *,
        shows_bar: bool,
        trackers: Trackers,
        timings: Path | None,
        on_report: Callable[[dict[str, float]], None],
    ) -> None:
        self._on_report = on_report
        self._unit, self._interval = unit, interval
        self._trackers = trackers
        self._timings = GrowingFile(timings) if timings else None
        if self._timings and not (self._timings.path.exists() and self._timings.path.stat().st_size):
            self._timings.append(b"update,step_seconds,wait_seconds\n")
        self._usage = _Usage(device)
        self._recent: list[UpdateResult] = []
        self._since = time.perf_counter()
        self._update, self._epoch = update, 0
        self._last_update: int | None = None
        #: The time and the update after this launch's first update, which is slow
        self._warmed_up: tuple[float, int] | None = None
        self._bar = tqdm(
            initial=update, unit="update", disable=None if shows_bar else True, dynamic_ncols=True, smoothing=0.05
        )

    def set_target(self, update: int, title: str, is_the_end: bool) -> None:
        self._bar.total, self._last_update = update, update if is_the_end else None
        self._bar.set_description(title, refresh=False)

    def reach_target(self) -> None:
        """Epochs differ in their number of batches, so the target was an estimate."""
        self._bar.total = self._bar.n

    def record(self, result: UpdateResult, update: int, epoch: int) -> None:
        if not self._recent:
            self._since = time.perf_counter() - result.step_seconds - result.wait_seconds
        self._recent.append(result)
        self._update, self._epoch = update, epoch
        self._warmed_up = self._warmed_up or (time.perf_counter(), update)
        self._bar.set_postfix_str(f"loss {result.meter.loss:.3f}, {self._speed():,.0f} {self._unit}/s", refresh=False)
        self._bar.update()
        if update % self._interval == 0:
            self.report()

    def report(self) -> None:
        """Sum up the updates since the last report."""
        if not self._recent:
            return
        applied = [result for result in self._recent if result.applied]
        meter = sum((result.meter for result in applied), Meter())
        parts = meter.mean_parts()
        scalars = {
            "loss": meter.loss,
            "learning-rate": self._recent[-1].learning_rate,
            "gradient-norm": statistics.fmean([result.gradient_norm for result in applied] or [math.nan]),
            f"{self._unit}-per-second": self._speed(),
        }
        logger.info(
            "Update %d, epoch %d: loss %.3f, learning rate %.3g, gradient norm %.3g, %.0f %s/s%s%s",
            *(self._update, self._epoch, *scalars.values(), self._unit),
            "".join(f", {name} {value:.4g}" for name, value in parts.items()),
            self._remainder(),
            extra=None if self._bar.disable else FILE_ONLY,
        )
        scalars |= parts
        self._trackers.log(scalars, self._update, "train")
        if self._timings:
            self._write_timings(self._timings)
        self._recent = []
        self._on_report(scalars)

    def report_usage(self, update: int) -> None:
        usage = self._usage.measure()
        logger.info(
            "  Resource use: %s.", ", ".join(f"{name} {value:.0f}" for name, value in usage.items()), extra=FILE_ONLY
        )
        self._trackers.log(usage, update, "use")

    def close(self) -> None:
        self._bar.close()
        if self._timings:
            self._timings.flush()

    def _remainder(self) -> str:
        """Checkpoints count towards the pace. Early stopping may end the run sooner."""
        if not (self._last_update and self._warmed_up and self._warmed_up[1] < self._update < self._last_update):
            return ""
        pace = (time.perf_counter() - self._warmed_up[0]) / (self._update - self._warmed_up[1])
        left = tqdm.format_interval(pace * (self._last_update - self._update))
        return f"; {left} left to update {self._last_update}"

    def _speed(self) -> float:
        return sum(result.meter.count for result in self._recent) / (time.perf_counter() - self._since)

    def _write_timings(self, timings: GrowingFile) -> None:
        step = statistics.fmean(result.step_seconds for result in self._recent)
        wait = statistics.fmean(result.wait_seconds for result in self._recent)
        timings.append(f"{self._update},{step:.6f},{wait:.6f}\n".encode())


class _Usage:
    """The CPU time and memory that this worker's process uses."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._since = time.monotonic(), time.process_time()

    def measure(self) -> dict[str, float]:
        """CPU use is the mean since the last call, with 100 for one core. Memory is the peak so far."""
        (wall, cpu), self._since = self._since, (time.monotonic(), time.process_time())
        peak = peak_memory() / 2**20
        usage = {"cpu-percent": 100 * (self._since[1] - cpu) / max(1e-9, self._since[0] - wall), "memory-mb": peak}
        if cuda.is_gpu(self._device):
            usage["gpu-memory-mb"] = cuda.peak_memory(self._device) / 2**20
            if (percent := cuda.utilization(self._device)) is not None:
                usage["gpu-percent"] = percent
        return usage
