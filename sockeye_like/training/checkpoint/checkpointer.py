"""Saving a run: first the commit of its training state, then the files that users see in the model folder.

Those files follow from the state, so a resume writes again whatever a crash has left out.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from sockeye_like.config.options import plain_values
from sockeye_like.config.resuming import ARGUMENTS_NAME, ORIGINS_NAME, origins_json
from sockeye_like.config.training import TrainerSettings
from sockeye_like.core.errors import RunFailed
from sockeye_like.core.protocols import Job
from sockeye_like.core.version import __version__
from sockeye_like.runtime.files import write_file, write_link
from sockeye_like.runtime.weight_files import AVERAGE_NAME, BEST_NAME, Weights, copy_to_cpu, params_name, save_tensors
from sockeye_like.training.checkpoint.folder import OutputFolder
from sockeye_like.training.checkpoint.history import Row, write_metrics
from sockeye_like.training.checkpoint.store import State
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.run_state import RunState


class Checkpointer:
    """Every worker calls each method. The state store decides who writes a state; the primary writes all else."""

    def __init__(
        self,
        folder: OutputFolder,
        job: Job,
        run: RunState,
        settings: TrainerSettings,
        header: Mapping[str, Any],
        workers: Workers,
    ) -> None:
        """`header` is what each state records of the launch that saved it."""
        self.folder = folder
        self._job = job
        self._run = run
        self._settings = settings
        self._options = settings.checkpoints
        self._header = header
        self._workers = workers
        #: The best scheduled checkpoint: its number, its weights and, if the run may roll back, the step's whole state
        self._best: dict[str, Any] | None = None

    def begin(self) -> None:
        weights = self._run.step.weights()

        def write() -> None:
            write_file(self.folder.state_folder / ORIGINS_NAME, origins_json(self._settings))
            self._write_description()
            self._write_weights(params_name(0), weights)

        self._on_primary(write)

    def resume(self, state: State) -> None:
        """Finish whatever a crash has left undone after the commit of `state`."""
        self._best = state["best"]

        def write() -> None:
            self._write_description()
            if self._best:
                self._write_weights(params_name(self._best["checkpoint"]), self._best["weights"])
            self._publish(state["validated"], is_best=False)

        self._on_primary(write)

    def save_checkpoint(self, outputs: list[str] | None, is_best: bool, rolls_back: bool) -> None:
        """Save the history's newest checkpoint. With `rolls_back`, a resume starts from the best one's weights."""
        run, current = self._run, self._run.step.state_dict()
        if is_best and not run.history.provisional:
            kept = current if run.schedule.rolls_back else {"weights": current["weights"]}
            self._best = {"checkpoint": len(run.history.rows), **kept}
        if outputs is not None:
            self._on_primary(lambda: self._write_lines(f"decode.output.0.{len(run.history.all_rows):05d}", outputs))
        self._commit(self._best if rolls_back and self._best else current, current["weights"], is_best)

    def save_state(self) -> None:
        """Save without a checkpoint, so that early stopping and schedules are not affected."""
        self._commit(self._run.step.state_dict(), None, is_best=False)

    def roll_back(self) -> None:
        """Load the weights and the optimizer state of the best checkpoint."""
        self._run.step.load_state_dict(self._best or {})

    def save_average(self, weights: Weights, is_best: bool) -> None:
        def write() -> None:
            self._write_weights(AVERAGE_NAME, weights)
            if is_best:
                write_link(self.folder.path / BEST_NAME, AVERAGE_NAME)

        self._on_primary(write)

    def record_failure(self, row: Row) -> None:
        """Show a checkpoint in the metrics files without keeping it."""
        self._on_primary(lambda: write_metrics(self.folder.path, [*self._run.history.rows, row]))

    def _commit(self, step_state: dict[str, Any], validated: Weights | None, is_best: bool) -> None:
        """`validated` are the weights of the history's newest checkpoint, if this save is for that one."""
        state = {**self._header, **self._run.state_dict(step_state), "best": self._best, "validated": validated}
        with _explaining_write_errors(self.folder.path):
            self.folder.states.commit(state)
        self._on_primary(lambda: self._publish(validated, is_best))

    def _on_primary(self, write: Callable[[], None]) -> None:
        self._workers.primary_only(_explaining_write_errors(self.folder.path)(write))

    def _publish(self, validated: Weights | None, is_best: bool) -> None:
        rows, link = self._run.history.all_rows, self.folder.path / BEST_NAME
        if validated is not None:
            self._write_weights(params_name(len(rows)), validated)
        # A plain file of that name is the user's own, such as an average. Only a new best checkpoint replaces it.
        if rows and (is_best or link.is_symlink() or not link.exists()):
            write_link(link, params_name(self._run.criterion.best(rows)))
        write_metrics(self.folder.path, rows)
        if self._options.keep_last_params > 0:
            self._prune()

    def _prune(self) -> None:
        options, run = self._options, self._run
        keep = {0} if options.keep_initializations else set()
        # A provisional checkpoint may yet be dropped, so it must push out no file that would be needed without it.
        for rows in filter(None, (run.history.rows, run.history.all_rows)):
            keep.add(run.criterion.best(rows))
            keep.update(run.criterion.top(rows, options.average_best, "best"))
            keep.update(run.cache_criterion.top(rows, options.cache_last_best_params, options.cache_strategy))
        for checkpoint in set(range(len(run.history.all_rows) - options.keep_last_params + 1)) - keep:
            (self.folder.path / params_name(checkpoint)).unlink(missing_ok=True)

    def _write_description(self) -> None:
        arguments = yaml.safe_dump(plain_values(self._settings), default_flow_style=None, allow_unicode=True)
        files = {**self._job.files, "version": __version__.encode(), ARGUMENTS_NAME: arguments.encode()}
        for name, content in files.items():
            write_file(self.folder.path / name, content)
        if decoder := self._job.decoder:
            self._write_lines("decode.source.0", decoder.inputs)
            self._write_lines("decode.target.0", decoder.references)

    def _write_lines(self, name: str, lines: Sequence[str]) -> None:
        write_file(self.folder.path / name, "".join(f"{line}\n" for line in lines).encode())

    def _write_weights(self, name: str, weights: Weights) -> None:
        if self._options.dtype != "float32":
            weights = copy_to_cpu(weights, getattr(torch, self._options.dtype))
        save_tensors(weights, self.folder.path / name)


@contextlib.contextmanager
def _explaining_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFailed(
            f"Could not write to {folder}: {error.strerror or error}. What was saved earlier is intact. "
            "Free some space or fix the disk, and run the same command to resume."
        ) from error
