"""Saving a run on the primary worker: first the commit of its state, then the files that follow from it."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from sockeye_like.core.errors import RunFailed
from sockeye_like.core.protocols import Job
from sockeye_like.runtime.files import write_link
from sockeye_like.runtime.weight_files import AVERAGE_NAME, BEST_NAME, Weights, params_name
from sockeye_like.training.checkpoint.folder import OutputFolder
from sockeye_like.training.checkpoint.history import History, Row
from sockeye_like.training.checkpoint.metrics_files import write_metrics
from sockeye_like.training.checkpoint.publishing import Publisher
from sockeye_like.training.checkpoint.states import State

logger = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, folder: OutputFolder, publisher: Publisher, history: History, header: Mapping[str, Any]) -> None:
        self.folder = folder.path
        self._states = folder.states
        self._publisher = publisher
        self._history = history
        self._header = header
        #: The weights of the best checkpoint on the beat, its number and, for a rollback, all of the learner's state
        self.best: dict[str, Any] | None = None

    def begin(self, job: Job, first_weights: Weights) -> None:
        with self._writing():
            self._publisher.write_origins()
            self._describe(job)
            self._publisher.write_weights(params_name(0), first_weights)

    def resume(self, job: Job, state: State) -> None:
        """Finish whatever a crash has left undone after the commit of `state`."""
        self.best = state["best"]
        with self._writing():
            self._describe(job)
            if self.best:
                self._publisher.write_weights(params_name(self.best["checkpoint"]), self.best["weights"])
            self._publish(state["validated"], is_best=False)

    def save(self, state: State, validated: Weights | None, outputs: list[str] | None, is_best: bool) -> None:
        """`validated` are the weights of the history's newest checkpoint, if this save is for that one."""
        with self._writing():
            if outputs is not None:
                self._publisher.write_lines(f"decode.output.0.{len(self._history.all_rows):05d}", outputs)
            self._states.commit({**self._header, **state, "best": self.best, "validated": validated})
            self._publish(validated, is_best)

    def keep_average(self, weights: Weights, is_best: bool) -> None:
        with self._writing():
            self._publisher.write_weights(AVERAGE_NAME, weights)
            if is_best:
                write_link(self.folder / BEST_NAME, AVERAGE_NAME)

    def record_failure(self, row: Row) -> None:
        """Show a checkpoint in the metrics without keeping it."""
        with self._writing():
            write_metrics(self.folder, [*self._history.rows, row])

    def _describe(self, job: Job) -> None:
        self._publisher.write_description(job.files)
        if job.decoder:
            self._publisher.write_lines("decode.source.0", job.decoder.inputs)
            self._publisher.write_lines("decode.target.0", job.decoder.references)

    def _publish(self, validated: Weights | None, is_best: bool) -> None:
        if validated is not None:
            self._publisher.write_weights(params_name(len(self._history.all_rows)), validated)
        self._publisher.link_best(self._history, is_best)
        write_metrics(self.folder, self._history.all_rows)
        self._publisher.prune(self._history)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunFailed(
                f"Could not write to {self.folder}: {error.strerror or error}. What was saved before is whole: "
                "make room or mend the disk, and the same command goes on from there."
            ) from error
