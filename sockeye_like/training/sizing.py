"""Finding the largest pass that fits, by trying the largest batches of the data, and keeping to it.

Linux kills a process that takes too much, so a trial never just hopes: it starts with a few rows, measures them, and
grows only as far as that measure says will fit.
"""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import psutil
import torch

from sockeye_like.config.options import plain_values
from sockeye_like.core.errors import OutOfMemory
from sockeye_like.core.protocols import Job, PlannedBatch
from sockeye_like.device import cuda, memory
from sockeye_like.device.rng import restoring_buffers
from sockeye_like.device.torch_compat import bytes_of
from sockeye_like.process.lifecycle import release_freed_memory
from sockeye_like.training.cut import Cut, Pass
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.flops import FlopModel
from sockeye_like.training.memory import NO_ROOM_FOR_THE_OPTIMIZER, too_large
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.passes import PassRunner, Shortage
from sockeye_like.training.precision.modes import Precision

logger = logging.getLogger(__name__)

#: The share of the free memory that a pass may take. The rest is for fragmentation, which is worse in glibc's heap.
_SHARE_ON_A_GPU, _SHARE_ON_A_CPU = 0.9, 0.6
_FEW_ROWS, _FEW_POSITIONS = 8, 256
#: Each core brings its own cache, so more than these take larger passes.
_FEW_CORES = 4
_MOST_GROWTH, _LEAST_GROWTH = 8, 1.1
#: What is left of a pass's size after memory has run out for it
_SHRINKAGE = 0.75


class ExampleTooLarge(OutOfMemory):
    """Every worker raises it at once, before the update has changed a weight."""


def few_rows(batch: PlannedBatch, least: int = 2) -> Pass:
    """A pass that fits if anything does. A trace needs two rows, or it would freeze their number."""
    return Pass.of_widest(batch, max(least, min(_FEW_ROWS, _FEW_POSITIONS // int(batch.widths.max()))))


class Sizer:
    """It owns the run's `cut`. Every worker calls each method, and all come to the same one."""

    def __init__(
        self,
        job: Job,
        settings: TrainerSettings,
        runner: PassRunner,
        precision: Precision,
        workers: Workers,
        small: Pass,
    ) -> None:
        self.flops = FlopModel()
        self._job, self._settings, self._runner, self._precision = job, settings, runner, precision
        self._workers, self.small = workers, small
        self._is_on_gpu = cuda.is_gpu(workers.device)
        cores = min(workers.gather(torch.get_num_threads()))
        fastest = 0 if self._is_on_gpu else (job.largest_cpu_pass or 0) * max(1, cores // _FEW_CORES)
        limit = min(filter(None, (settings.updates.global_batch_size and job.largest_pass, fastest)), default=None)
        self.cut = Cut(workers.count, max(1, workers.count // settings.batches_in_update(workers.count)), limit)
        #: The largest pass of each batch that was tried
        self.largest: list[Pass] = []
        self._conditions, self._is_proven = self._describe_conditions(), False

    def fit(self, keeps_graphs: bool = False) -> None:
        """Lowers the limit as far as the memory asks. One that an earlier launch has worked with needs no margin."""
        share = 1 if self._is_proven else _SHARE_ON_A_GPU if self._is_on_gpu else _SHARE_ON_A_CPU
        if keeps_graphs and not self._is_proven:
            # CUDA graphs hold on to the memory of a pass, and a new shape first runs beside them.
            share /= 2
        with self._trying():
            for batch in self._job.batch_loader.largest():
                wanted = len(self.cut.rounds(batch.widths)[0][0])
                self.largest.append(fitting := Pass.of_widest(batch, self._most_rows(batch, wanted, share)))
                if len(fitting.rows) < wanted:
                    self.cut = dataclasses.replace(self.cut, limit=fitting.size)
                    if self._is_proven:
                        logger.warning("There is less memory than before, so passes are smaller from here.")
            if not self.flops.is_known_near(self.small.width):
                self._count_flops(self.small)
        self._announce()

    def try_again(self, others: Sequence[Pass]) -> None:
        """Runs them and the largest passes, and drops the results."""
        with self._trying():
            for trial in (*others, *self.largest):
                self._runner.run([trial], 0.0)

    def shrink(self, shortage: Shortage, update: int) -> None:
        if shortage.rows == 1:
            raise ExampleTooLarge(*too_large(1, shortage.width, self._job).args)
        self.cut = dataclasses.replace(self.cut, limit=math.floor(_SHRINKAGE * shortage.rows) * shortage.width)
        logger.warning(
            "Update %d ran out of memory%s in a pass of %d examples. It is done again, and from here %s.",
            *(update, f" on worker {shortage.rank}" if self._workers.count > 1 else "", shortage.rows),
            self.describe_limit(),
        )
        self._announce()

    def describe_limit(self) -> str:
        return f"a pass has at most {self.cut.limit:,} {'padded positions' if self.small.width > 1 else 'examples'}"

    def state_dict(self) -> dict[str, Any]:
        return {"limit": self.cut.limit, "conditions": self._conditions}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Dropout depends on the cut, so a resume keeps it unless its memory or its needs have changed."""
        if state["conditions"] == self._conditions:
            self.cut, self._is_proven = dataclasses.replace(self.cut, limit=state["limit"]), True

    def _describe_conditions(self) -> str:
        device, values = self._workers.device, plain_values(self._settings)
        size = cuda.memory_for_tensors(device)[2] if self._is_on_gpu else psutil.virtual_memory().total
        devices = self._workers.gather(f"{cuda.device_name(device)} of {size / 2**30:.0f} GB")
        names = "global_batch_size", "batch_type", "execution", "activation_checkpointing", "parallel"
        needs = self._job.batch_size, self._job.largest_pass, self._precision.description, *map(values.get, names)
        return f"{len(devices)} x {' or '.join(sorted(set(devices)))}; {', '.join(map(str, needs))}"

    def _announce(self) -> None:
        cut, rank = self.cut, self._workers.rank
        if self._job.foresee:
            self._job.foresee(lambda rows: cut.rows_of(rank, np.ones(rows, int)), cut.teams)

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        """The gradients stay from one trial to the next, as they do between the passes of an update."""
        with restoring_buffers(self._job.task.model):
            yield
        self._precision.abandon_update()

    def _most_rows(self, batch: PlannedBatch, wanted: int, share: float) -> int:
        rows, fitting = min(wanted, len(few_rows(batch, least=1).rows)), 0
        while True:
            trial = Pass.of_widest(batch, rows)
            room = self._room_for(trial, share)
            if room is None and rows == 1:
                raise too_large(1, trial.width, self._job)
            if room is None:
                rows = wanted = math.floor(_SHRINKAGE * rows)
                if wanted <= fitting:
                    return fitting
                continue
            fitting, most = rows, max(1, math.floor(min(room, _MOST_GROWTH) * rows))
            if rows == wanted or most < min(wanted, max(rows + 1, _LEAST_GROWTH * rows)):
                return min(rows, most)
            rows = min(wanted, most)

    def _room_for(self, trial: Pass, share: float) -> float | None:
        """How many times over the pass would fit into that `share` of the free memory. None if that has run out."""
        runner = self._runner
        gauge = cuda.MemoryGauge(self._workers.device) if self._is_on_gpu else memory.Gauge(runner.ceiling.sharers)
        runner.at_peak = gauge.look
        is_counted = not self.flops.is_known_near(trial.width) and self._count_flops(trial)
        fits = is_counted or not runner.run([trial], 0.0).shortage
        runner.at_peak = lambda: None
        if not fits:
            return None
        gauge.look()
        release_freed_memory()
        # Workers on one machine take from the same memory, so all must have let go before any measures.
        self._workers.gather_numbers([0])
        if not self._is_on_gpu:
            self._check_room_for_adam()
        room = share * (gauge.available() - self._optimizer_bytes_to_come()) / max(1, gauge.peak - gauge.in_use())
        return float(self._workers.gather_numbers([room]).min())

    def _count_flops(self, trial: Pass) -> bool:
        """Returns whether the pass went through. Some models fail only while they are watched, and go uncounted."""
        self._runner.wrap_if_needed()
        with self.flops.counting(trial):
            has_failed = self._runner.run([trial], 0.0, may_fail=True).shortage
        if has_failed:
            self.flops.forget(trial)
        return not has_failed

    def _check_room_for_adam(self) -> None:
        """Its first step would get the process killed, without a word."""
        is_adam = self._settings.optimization.optimizer.startswith("adam") and not self._job.custom_optimizer
        room = memory.available_memory(self._runner.ceiling.sharers, with_swap=True)
        if self._workers.gather_numbers([is_adam and self._optimizer_bytes_to_come() > room]).any():
            raise OutOfMemory(NO_ROOM_FOR_THE_OPTIMIZER)

    def _optimizer_bytes_to_come(self) -> int:
        """Before its first step an optimizer has no state. Adam's is the largest of the usual ones."""
        options, precision = self._settings.optimization, self._precision
        copies = bool(options.momentum) if options.optimizer == "sgd" else 2
        trained = [master for master in precision.masters if master.requires_grad]
        return 0 if precision.optimizer.state else copies * bytes_of(trained)
