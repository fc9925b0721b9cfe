"""A dry run: a short rehearsal of every part of a run, and from it a forecast of memory, time and disk."""

import contextlib
import importlib
import logging
import math
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from sockeye_like.core.errors import RunFailed
from sockeye_like.core.protocols import Job
from sockeye_like.device import cuda
from sockeye_like.device.memory import Gauge, peak_memory
from sockeye_like.device.torch_compat import bytes_of
from sockeye_like.process.lifecycle import release_freed_memory
from sockeye_like.storage.files import nearest_existing
from sockeye_like.storage.weights import copy_to_cpu, save_tensors
from sockeye_like.training.cut import Pass
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.run_state import RunState
from sockeye_like.training.validation import Validator

logger = logging.getLogger(__name__)

#: Updates are timed until either is reached.
_MOST_UPDATES, _MOST_SECONDS = 30, 15
#: So many coming updates tell what an average one has to compute.
_UPDATES_PLANNED = 200
_VALIDATION_PASSES = 4
#: The heap has nearly reached its size after passes of so many shapes.
_SHAPES = 6
#: Over a whole run, fragmentation adds about this share to the memory that comes and goes.
_HEAP_GROWTH = 0.2
_MOST_BYTES_WRITTEN = 2**26
#: The plot and the other reports: in all, for each checkpoint, and for each line of the log
_REPORT_BYTES, _BYTES_A_CHECKPOINT, _BYTES_A_LINE = 100_000, 3000, 400


@dataclass(frozen=True)
class _Sizes:
    """The bytes that a checkpoint writes."""

    weights: int
    state: int
    #: What a state keeps of the best checkpoint
    best: int


@dataclass
class Forecast:
    """Every worker makes it. The rehearsal trains, so the run must not go on afterward."""

    job: Job
    run: RunState
    settings: TrainerSettings
    validator: Validator
    workers: Workers
    #: The encoded corpus, which a real run keeps in its folder
    scratch: Path

    def lines(self) -> list[str]:
        """Rehearses the run and returns the report. Only rank zero's report is complete."""
        run, first = self.run, self.run.progress.updates
        last, checkpoints_done, peak_rate = run.last_update(), len(run.history.rows), run.peak_rate()
        trial, per_update = self._time_updates(None if last is None else last - first)
        # A limit on examples can be told only now.
        last = min(filter(None, (last, run.last_update())), default=None)
        self._fill_memory(run.progress.updates - first)
        per_checkpoint = self._time_validation()
        sizes = self._sizes()
        per_checkpoint += self._seconds_to_write(sizes.weights + sizes.state + sizes.best)
        if limit := self.settings.stopping.max_seconds:
            interval = run.checkpoint_interval or 1
            laps = math.ceil(max(0, limit - run.progress.seconds) / (interval * per_update + per_checkpoint))
            last = min(filter(None, (last, (first // interval + laps) * interval)), default=None)
        return [
            trial,
            f"Peak learning rate: {peak_rate:.3g}",
            *self._memory(),
            f"Speed: {per_update:.3g} s an update, and {per_checkpoint:.3g} s a checkpoint",
            self._time(first, last, checkpoints_done, per_update, per_checkpoint),
            self._disk(sizes, last),
        ]

    def _time_updates(self, left: int | None) -> tuple[str, float]:
        """Returns a line about the first update, and the seconds of an average one."""
        run, seconds, flops, start = self.run, list[float](), list[float](), time.perf_counter()
        updates_in_epoch, usual_flops = run.updates_in_epoch, self._mean_flops(max(1, left or _UPDATES_PLANNED))
        while len(seconds) < max(1, min(_MOST_UPDATES, _MOST_UPDATES if left is None else left)):
            run.step.clock.lap()
            result, times = run.advance(), run.step.clock.lap()
            seconds.append(times.total)
            flops.append(float(self.workers.gather_numbers([times.flops]).sum()))
            if len(seconds) == 1:
                line = (
                    f"Trial update: {result.meter.count:,.0f} {run.unit}, loss {result.meter.loss:.3f}, gradient norm "
                    f"{result.gradient_norm:.3g}"
                    + (f"; an epoch has {updates_in_epoch:,} updates" if updates_in_epoch else "")
                )
            if self.workers.broadcast(time.perf_counter() - start > _MOST_SECONDS):
                break
        # The first update also builds the optimizer's state.
        seconds, flops = seconds[1:] or seconds, flops[1:] or flops
        return line, sum(seconds) * (usual_flops / sum(flops) if usual_flops and sum(flops) else 1 / len(seconds))

    def _mean_flops(self, count: int) -> float | None:
        """The mean operations of the next `count` updates on all workers, or None if rows have no lengths."""
        run, size = self.run, self.run.batches_per_update
        if run.batch_loader.peek(1)[0].widths.max() == 1:
            return None
        batches = run.batch_loader.peek(max(size, min(count * size, _UPDATES_PLANNED)))
        updates = [run.step.passes(batches[start : start + size], 0) for start in range(0, len(batches), size)]
        local = sum(run.step.sizer.flops.of(passes) for passes in updates) / len(updates)
        return float(self.workers.gather_numbers([local]).sum())

    def _fill_memory(self, updates: int) -> None:
        """Memory reaches its peak only once the optimizer has its state, and passes of several shapes have come."""
        step, coming = self.run.step, self.run.batch_loader.peek(max(1, _SHAPES - updates))
        step.sizer.try_again([Pass(batch, step.sizer.cut.rounds(batch.widths)[0][0]) for batch in coming])

    def _time_validation(self) -> float:
        """It calls the user's metrics. Without a decoder they score the whole validation data, as they will."""
        step, passes, start = self.run.step, self.validator.local_passes(), time.perf_counter()
        sample = passes if self.job.predictions else passes[:: math.ceil(len(passes) / _VALIDATION_PASSES) or 1]
        # At the end of a run, the average is in memory beside the weights.
        averages = self.settings.checkpoints.average_best > 1 and step.parallelism.is_replicated
        with step.evaluating(copy_to_cpu(step.weights()) if averages else None):
            began = time.perf_counter()
            self.validator.loss(sample)
            scale = sum(each.size for each in passes) / max(1, sum(each.size for each in sample))
            seconds = began - start + scale * (time.perf_counter() - began)
            decoded, decoding_seconds = self.validator.rehearse_decoding()
        is_fatal = self.settings.checkpoints.stop_training_on_decoder_failure
        if decoded.failures and (is_fatal or decoded.scores.get(self.run.monitored.name, 0) is None):
            raise RunFailed(f"{'. '.join(decoded.failures)}. The run could not go by {self.run.monitored.name}.")
        return seconds + decoding_seconds

    def _sizes(self) -> _Sizes:
        state = self.run.step.state_dict()
        weights, whole = bytes_of(state["weights"]), bytes_of(state)
        return _Sizes(weights, whole, whole if self.run.schedule.rolls_back else weights)

    def _seconds_to_write(self, size: int) -> float:
        """It goes by the disk of the temporary folder, since a dry run leaves the output alone."""
        if not self.workers.is_rank_zero:
            return 0.0
        content = torch.ones(min(size, _MOST_BYTES_WRITTEN), dtype=torch.uint8)
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            save_tensors(content, Path(folder, "state"))
            return (time.perf_counter() - start) * size / max(1, len(content))
        return 0.0

    def _memory(self) -> Iterator[str]:
        workers = self.workers
        if workers.is_rank_zero:
            # A real run draws plots.
            importlib.import_module("matplotlib.figure")
        release_freed_memory()
        gauge = Gauge(self.run.step.runner.ceiling.sharers)
        lasting, peak = gauge.in_use(), peak_memory()
        peak += round(_HEAP_GROWTH * (peak - lasting))
        uses = {"Memory": (peak, lasting + gauge.available())}
        if cuda.is_gpu(workers.device):
            uses = {"GPU memory": cuda.memory_for_tensors(workers.device)[:2], **uses}
        for title, use in uses.items():
            peak, room = max(workers.gather(use), key=lambda use: use[0] / use[1])
            whose = " for the fullest worker" if workers.count > 1 else ""
            yield f"{title}: {_in_bytes(peak)} at the peak{whose}, of {_in_bytes(room)}"

    def _time(self, first: int, last: int | None, done: int, per_update: float, per_checkpoint: float) -> str:
        run, interval = self.run, self.run.checkpoint_interval

        def until(update: int) -> str:
            checkpoints = max(0, run.checkpoints_until(update) - done)
            duration = tqdm.format_interval(
                math.ceil(max(0, update - first) * per_update + checkpoints * per_checkpoint)
            )
            return f"{duration} (update {update:,})"

        coming = min(filter(None, (interval and (first // interval + 1) * interval, last)), default=None)
        parts = [f"the {'next' if first else 'first'} checkpoint after {until(coming)}"] if coming else []
        earliest = self._earliest_stop()
        if earliest and (not last or earliest < last):
            parts.append(f"early stopping not before {until(max(earliest, coming or 0))}")
            parts.append(f"the end after at most {until(last)}" if last else "no upper limit")
        else:
            parts.append(f"the end after {until(last)}" if last else "no end that can be told")
        return f"Time: {'; '.join(parts)}"

    def _earliest_stop(self) -> int | None:
        patience, run = self.settings.patience, self.run
        if patience is None:
            return None
        stopping, first = self.settings.stopping, 0 if self.job.start.is_validated_first else 1
        minimums = stopping.min_updates or 0, (stopping.min_num_epochs or 0) * run.updates_in_epoch
        return max((patience + first) * run.checkpoint_interval, *minimums) or None

    def _disk(self, sizes: _Sizes, last: int | None) -> str:
        end, output = last or self._earliest_stop() or self.run.checkpoint_interval or 1, Path(self.settings.output)
        size, count = self._folder_size(sizes, end), self.run.checkpoints_until(end)
        # A third state is written before the first goes.
        peak = size + (sizes.state + sizes.best if count > 2 else 0)
        free = shutil.disk_usage(nearest_existing(output)).free
        line = f"Disk: {_in_bytes(size)}, and {_in_bytes(peak)} while saving, of {_in_bytes(free)} that are free"
        if not last and self.settings.checkpoints.keep_last_params <= 0:
            line += (
                f"; that is for {count:,} checkpoints, and each further one adds {_in_bytes(self._file_size(sizes))}"
            )
        if self.workers.is_rank_zero and peak - _bytes_in(output) > free:
            logger.warning("The disk of %s is too small for this run. --keep-last-params keeps fewer weights.", output)
        return line

    def _file_size(self, sizes: _Sizes) -> int:
        return sizes.weights // (1 if self.settings.checkpoints.dtype == "float32" else 2)

    def _folder_size(self, sizes: _Sizes, end: int) -> int:
        """The bytes at the update `end`. The last checkpoints count as the best, unless patience can end the run."""
        job, options, count = self.job, self.settings.checkpoints, self.run.checkpoints_until(end)
        files = count + 1
        if options.keep_last_params > 0:
            top = max(1, options.average_best, options.cache_last_best_params)
            # When patience runs out, the best checkpoints lie before the last ones.
            patience = 0 if self.settings.stopping.checkpoint_improvement_threshold else self.settings.patience or 0
            apart = patience if count > patience else 0
            kept = min(options.keep_last_params + top, max(options.keep_last_params, top + apart))
            files = min(files, kept + options.keep_initializations)
        files += min(options.average_best, count) > 1
        decoded = sum(len(line.encode()) + 1 for line in job.decoder.references) if job.decoder else 0
        reports = _REPORT_BYTES + self.workers.count * (
            count * _BYTES_A_CHECKPOINT + end // options.log_interval * _BYTES_A_LINE
        )
        fixed = _bytes_in(self.scratch) + sum(map(len, job.files.values())) + bytes_of(job.start.base_weights)
        states = min(2, count) * (sizes.state + sizes.best)
        if job.start.is_validated_first and count == 2:
            # The first is from before the optimizer had a state.
            states = sizes.state + sizes.best + 2 * sizes.weights
        return fixed + files * self._file_size(sizes) + states + (count + 2) * decoded + reports


def _bytes_in(folder: Path) -> int:
    """A live run may be deleting files there."""
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            total += path.lstat().st_size if not path.is_dir() else 0
    return total


def _in_bytes(size: int) -> str:
    return f"{size / 2**30:,.2f} GB" if size >= 2**30 else f"{size / 2**20:,.1f} MB"
