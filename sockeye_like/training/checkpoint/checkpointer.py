"""Saving a run: first the commit of its training state, then the files that users see in the model folder.

Those files follow from the state, so a resume writes again whatever a crash has left out.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.core.protocols import Job
from sockeye_like.core.version import __version__
from sockeye_like.process.lifecycle import release_freed_memory
from sockeye_like.storage.checksums import CHECKSUMS_NAME, checksum_of, checksums_file, listed_checksums
from sockeye_like.storage.files import check_owned, delete, write_file
from sockeye_like.storage.model_dir import AVERAGE_NAME, BASE_NAME, DATA_INFO_NAME, params_name
from sockeye_like.storage.run_settings import ARGUMENTS_NAME, ORIGINS_NAME, origins_json
from sockeye_like.storage.tensor_files import is_sound
from sockeye_like.storage.weights import BestLink, Weights, copy_to_cpu, on_cpu
from sockeye_like.training.checkpoint.background import BackgroundWriter
from sockeye_like.training.checkpoint.folder import OutputFolder
from sockeye_like.training.checkpoint.history import Row, write_metrics
from sockeye_like.training.checkpoint.store import State
from sockeye_like.training.checkpoint.weight_record import WeightRecord
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.reporting.launches import LaunchRecord
from sockeye_like.training.run_state import RunState

logger = logging.getLogger(__name__)

#: The settings that name the first weights. Whatever a resume gives for them, those weights stay where they came from.
_OF_THE_START = ("finetune", "params")


class Checkpointer:
    """Every worker calls each method. The state store decides who writes a state; the primary writes all else."""

    def __init__(
        self,
        folder: OutputFolder,
        job: Job,
        run: RunState,
        settings: TrainerSettings,
        header: Mapping[str, Any],
        launch: LaunchRecord | None,
        workers: Workers,
    ) -> None:
        """`header` is what a state records of this launch, once it has trained. Only the primary has a `launch`."""
        self.folder = folder
        self._job = job
        self._run = run
        self._settings = settings
        self._options = settings.checkpoints
        self._header = header
        #: From the state that was resumed: what stays true until this launch has made an update
        self._inherited: State = {}
        self._first_update = 0
        self._launch = launch
        self._weight_record = WeightRecord(folder.path)
        self._workers = workers
        self._best_link = BestLink(folder.path)
        #: It must have finished before the history changes, and before anything else is saved.
        self.background = BackgroundWriter(workers, run.step.parallelism.is_replicated)
        #: From a checkpoint that reduces the learning rate until `roll_back`
        self._rollback_is_due = False

    def begin(self) -> None:
        def describe() -> None:
            write_file(self.folder.state_folder / ORIGINS_NAME, origins_json(self._settings))
            self._write_description()
            self._write_arguments(self._header["arguments"])
            self._weight_record.load(assumed=[BASE_NAME, params_name(0)])

        self._on_primary(describe)
        if base := self._job.start.base_weights:
            with self._run.step.evaluating():
                self._on_primary(lambda: self._weight_record.save(BASE_NAME, on_cpu(base)))
        self._save_weights(params_name(0), self._run.step.weights())

    def resume(self, state: State) -> None:
        """Finish whatever a crash has left undone after the commit of `state`, and let go of its tensors."""
        del state["learner"]
        self._inherited = {key: state[key] for key in (*self._header, "feed")}
        self._first_update, earlier = self._run.progress.updates, state["arguments"]
        arguments = self._header["arguments"] | {name: earlier[name] for name in _OF_THE_START if name in earlier}
        self._header = {**self._header, "arguments": arguments, "inputs": state["inputs"]}
        numbered = map(params_name, range(len(self._run.history.all_rows) + 1))
        assumed = [*numbered, *([AVERAGE_NAME] if earlier.get("average_best") else [])]

        def describe() -> None:
            self._refuse_other_vocabularies()
            self._write_description()
            self._write_arguments(earlier)
            self._weight_record.load(assumed)

        self._on_primary(describe)
        self._save_validated(state.pop("validated"))
        if state["best"]:
            self._restore_if_lost(params_name(state["best"]["checkpoint"]))
        self._on_primary(lambda: self._publish(is_best=False))
        if state.get("rolls_back"):
            self.roll_back()

    def save_checkpoint(self, outputs: list[str] | None, is_best: bool, rolls_back: bool, is_awaited: bool) -> bool:
        """Save the history's newest checkpoint. With `rolls_back`, a resume starts from the best one's weights.

        Returns whether it is on disk. Unless it `is_awaited`, a large one may be left to the `background`.
        """
        run, current, new_best = self._run, self._run.step.state_dict(), None
        if is_best and not run.history.provisional:
            kept = current if run.schedule.rolls_back else {"weights": current["weights"]}
            new_best = {"checkpoint": len(run.history.rows), **kept}
        if outputs is not None:
            self._on_primary(lambda: self._write_lines(f"decode.output.0.{len(run.history.all_rows):05d}", outputs))
        self._rollback_is_due = rolls_back
        if is_awaited or rolls_back or not self.background.suits(current):
            self._commit(current, current["weights"], is_best, new_best)
            return True
        name = params_name(len(run.history.all_rows))

        def write(copies: tuple[State, State | None, Weights], writers: Workers) -> None:
            state, best, weights = copies
            with _explaining_write_errors(self.folder.path):
                self.folder.states.commit(state, best, writers)
                if writers.is_primary:
                    self._record(state)
                    self._write_weights(name, weights)
                    self._publish(is_best)

        whole = run.step.parallelism.gathered(current["weights"])
        self.background.start((self._state(current, current["weights"]), new_best, whole), write)
        return False

    def save_state(self) -> None:
        """Save without a checkpoint, so that early stopping and schedules are not affected."""
        self.background.finish()
        self._commit(self._run.step.state_dict(), None, is_best=False)

    def roll_back(self) -> None:
        """Load the weights and the optimizer state of the best checkpoint."""
        step = self._run.step
        # The optimizer state that is read takes the place of the present one in memory.
        step.optimizer.state.clear()
        release_freed_memory()
        step.load_state_dict(self.folder.states.load_best())
        release_freed_memory()
        self._rollback_is_due = False

    def check_average_is_free(self) -> None:
        if self._workers.broadcast_from_rank_zero(lambda: self._weight_record.is_foreign(AVERAGE_NAME)):
            path = self.folder.path / AVERAGE_NAME
            raise UserError(f"It would replace {path}, which this run did not write. Move that, and run again.")

    def save_average(self, weights: Weights, is_best: bool) -> None:
        def write() -> None:
            self._write_weights(AVERAGE_NAME, weights)
            if is_best:
                self._best_link.point_to(AVERAGE_NAME, is_news=True)

        self._on_primary(write)

    def record_failure(self, row: Row) -> None:
        """Show a checkpoint in the metrics files without keeping it."""
        self.background.finish()
        self._on_primary(lambda: write_metrics(self.folder.path, [*self._run.history.rows, row]))

    def _commit(
        self, step_state: dict[str, Any], validated: Weights | None, is_best: bool, new_best: State | None = None
    ) -> None:
        """`validated` are the weights of the history's newest checkpoint, if this save is for that one."""
        state = self._state(step_state, validated)
        with _explaining_write_errors(self.folder.path):
            self.folder.states.commit(state, new_best, self._workers)
        self._on_primary(lambda: self._record(state))
        self._save_validated(validated)
        self._on_primary(lambda: self._publish(is_best))

    def _state(self, step_state: dict[str, Any], validated: Weights | None) -> State:
        own = {"validated": validated, "rolls_back": self._rollback_is_due}
        return {**self._header, **self._run.state_dict(step_state), **own, **self._still_inherited()}

    def _still_inherited(self) -> State:
        return self._inherited if self._run.progress.updates == self._first_update else {}

    def _record(self, state: State) -> None:
        """Of a state that is committed."""
        self._write_arguments(state["arguments"])
        if self._launch:
            self._launch.saved(state["progress"]["updates"])

    def _write_arguments(self, arguments: Mapping[str, Any]) -> None:
        content = yaml.safe_dump(arguments, default_flow_style=None, allow_unicode=True).encode()
        path = self.folder.path / ARGUMENTS_NAME
        if not (path.is_file() and path.read_bytes() == content):
            write_file(path, content)

    def _restore_if_lost(self, name: str) -> None:
        """The best weights may be damaged, or have been pruned after a state that has since proved damaged."""
        path = self.folder.path / name
        if not self._workers.broadcast_from_rank_zero(lambda: is_sound(path)):
            logger.warning("%s is missing or damaged, and is written again from the training state.", path)
            self._save_weights(name, self.folder.states.load_best().get("weights", {}))

    def _refuse_other_vocabularies(self) -> None:
        """Encoded data that was made again may have other subwords, such as with another SentencePiece."""
        try:
            listed = listed_checksums(self.folder.path)
        except UserError as error:
            logger.warning("%s The resume writes it again.", str(error).partition(" Copy")[0])
            return
        for name, content in self._job.files.items():
            if name.startswith("vocab.") and listed.get(name) not in (None, checksum_of(content)):
                raise UserError(
                    f"The run in {self.folder.path} cannot be resumed: its data now gives another {name} than it was "
                    f"trained with. Restore {self.folder.scratch}, or choose another --output and add --finetune."
                )

    def _on_primary(self, write: Callable[[], None]) -> None:
        self._workers.rank_zero_only(_explaining_write_errors(self.folder.path)(write))

    def _save_validated(self, part: Weights | None) -> None:
        if self._workers.broadcast(part is not None):
            self._save_weights(params_name(len(self._run.history.all_rows)), part or {})

    def _save_weights(self, name: str, part: Weights) -> None:
        weights = self._run.step.parallelism.gathered(part)
        self._on_primary(lambda: self._write_weights(name, weights))

    def _publish(self, is_best: bool) -> None:
        if rows := self._run.history.all_rows:
            self._best_link.point_to(params_name(self._run.criterion.best(rows)), is_best)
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
        old = set(range(len(run.history.all_rows) - options.keep_last_params + 1))
        self._weight_record.prune(map(params_name, old - keep))

    def _write_description(self) -> None:
        files = {**self._job.files, "version": __version__.encode()}
        if self._job.files:
            files[DATA_INFO_NAME] = "".join(f"{line}\n" for line in _sizes_of_data(self._job.summary)).encode()
            # An old list must never stand beside new files.
            delete(self.folder.path / CHECKSUMS_NAME)
            files[CHECKSUMS_NAME] = checksums_file(self._job.files)
        for name, content in files.items():
            check_owned(path := self.folder.path / name)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(path, content)
        if decoder := self._job.decoder:
            self._write_lines("decode.source.0", decoder.inputs)
            self._write_lines("decode.target.0", decoder.references)

    def _write_lines(self, name: str, lines: Sequence[str]) -> None:
        write_file(self.folder.path / name, "".join(f"{line}\n" for line in lines).encode())

    def _write_weights(self, name: str, weights: Weights) -> None:
        dtype = (self._still_inherited() or self._header)["arguments"].get("dtype", "float32")
        self._weight_record.save(name, weights if dtype == "float32" else copy_to_cpu(weights, getattr(torch, dtype)))


def _sizes_of_data(summary: Sequence[str]) -> Iterator[str]:
    """For a model card. What the summary says of dropped lines names files, and is left out."""
    is_of_data = False
    for line in summary:
        if is_of_data := line.startswith(("Training data: ", "Validation data: ")) or (is_of_data and line[:1] == " "):
            yield line.partition(" kept")[0]


@contextlib.contextmanager
def _explaining_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFailed(
            f"Could not write to {folder}: {error.strerror or error}. What was saved earlier is intact. "
            "Free some space or fix the disk, and run the same command to resume."
        ) from error
