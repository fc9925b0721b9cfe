"""Saving a run: first the commit of its training state, then the files that users see in the model folder.

Those files follow from the state, so a resume writes again whatever a crash has left out.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Job
from sockeye_like.core.version import __version__
from sockeye_like.device.meta import weights_are_needed
from sockeye_like.process.lifecycle import release_freed_memory
from sockeye_like.storage.checksums import CHECKSUMS_NAME, checksum_of, checksums_file, listed_checksums
from sockeye_like.storage.files import check_owned, delete, write_file
from sockeye_like.storage.migrations import State, weight_files_of
from sockeye_like.storage.model_dir import AVERAGE_NAME, BASE_NAME, DATA_INFO_NAME, params_name
from sockeye_like.storage.run_settings import ARGUMENTS_NAME, ORIGINS_NAME, origins_json
from sockeye_like.storage.weights import BestLink, Weights, copy_to_cpu, is_sound, load_weights, on_cpu
from sockeye_like.training.checkpoint.background import BackgroundWriter
from sockeye_like.training.checkpoint.folder import OutputFolder, WeightRecord, explaining_write_errors
from sockeye_like.training.checkpoint.history import Row, write_metrics
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.options import TrainerSettings
from sockeye_like.training.reporting.launches import LaunchRecord
from sockeye_like.training.run_state import RunState
from sockeye_like.training.supervision.signals import StopSignal

logger = logging.getLogger(__name__)

#: The settings that name the first weights. Whatever a resume gives for them, those weights stay where they came from.
_OF_THE_START = ("finetune", "params")


class Checkpointer:
    """Every worker calls each method. The state store decides who writes a state; rank zero writes all else."""

    def __init__(
        self,
        folder: OutputFolder,
        job: Job,
        run: RunState,
        settings: TrainerSettings,
        header: Mapping[str, Any],
        launch: LaunchRecord | None,
        workers: Workers,
        stop: StopSignal,
    ) -> None:
        """`header` is what a state records of this launch, once it has trained. Only rank zero has a `launch`."""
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
        self._stop = stop
        self._best_link = BestLink(folder.path)
        self._background = BackgroundWriter(workers, run.step.parallelism.is_replicated)
        #: True from a checkpoint that reduces the learning rate until `roll_back`
        self._rollback_is_due = False

    def begin(self) -> None:
        def describe() -> None:
            write_file(self.folder.state_folder / ORIGINS_NAME, origins_json(self._settings))
            self._write_model_files()
            self._write_arguments(self._header["arguments"])
            self._weight_record.load(assumed=[BASE_NAME, params_name(0)])

        self._on_rank_zero(describe)
        if base := self._job.start.base_weights:
            with self._run.step.evaluating():
                self._on_rank_zero(lambda: self._weight_record.save(BASE_NAME, on_cpu(base)))
        self._save_weights(params_name(0), self._run.step.weights())

    def resume(self, state: State) -> None:
        """Finish whatever a crash has left undone after the commit of `state`, and let go of its tensors."""
        del state["learner"]
        self._inherited = {key: state[key] for key in (*self._header, "feed")}
        self._first_update, earlier = self._run.progress.updates, state["arguments"]
        arguments = self._header["arguments"] | {name: earlier[name] for name in _OF_THE_START if name in earlier}
        self._header = {**self._header, "arguments": arguments, "inputs": state["inputs"]}

        def describe() -> None:
            self._refuse_other_vocabularies()
            self._write_model_files()
            self._write_arguments(earlier)
            self._weight_record.load(assumed=weight_files_of(state))

        self._on_rank_zero(describe)
        self._save_validated(state.pop("validated"))
        if state["best"]:
            self._restore_if_lost(params_name(state["best"]["checkpoint"]))
        self._on_rank_zero(lambda: self._publish(is_best=False))
        if state["rolls_back"]:
            self.roll_back()

    @property
    def recorded_arguments(self) -> Mapping[str, Any]:
        """The settings that have trained the weights: an earlier launch's, until this one has made an update."""
        arguments: Mapping[str, Any] = (self._still_inherited() or self._header)["arguments"]
        return arguments

    def save_checkpoint(self, outputs: list[str] | None, is_best: bool, rolls_back: bool, is_awaited: bool) -> None:
        """Save the history's newest checkpoint. With `rolls_back`, a resume starts from the best one's weights.

        Unless it `is_awaited`, a large one may be left to the background.
        """
        with self._stop.saving():
            self._save_checkpoint(outputs, is_best, rolls_back, is_awaited)

    def save_state(self) -> None:
        """Save without a checkpoint, so that early stopping and schedules are not affected."""
        if self._stop.is_saved:
            return
        with self._stop.saving():
            self._run.progress.seconds = self._run.elapsed()
            self._background.finish()
            self._commit(self._run.step.state_dict(), None, is_best=False)
            self._stop.note_saved()

    def poll_background(self) -> None:
        """Raises if a background save has failed."""
        self._background.finish_if_done()

    def await_background(self) -> None:
        """A background save must have finished before the history changes."""
        with self._stop.saving():
            self._background.finish()

    @contextlib.contextmanager
    def finishing_background(self) -> Iterator[None]:
        """An error that ends the run must not cost it the checkpoint before."""
        try:
            yield
        finally:
            with self._stop.saving():
                if (failure := self._background.wait()) and failure is not sys.exception():
                    logger.error("The last checkpoint may not be saved. %s", failure)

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

        self._on_rank_zero(write)

    def record_failure(self, row: Row) -> None:
        """Show a checkpoint in the metrics files without keeping it."""
        self._background.finish()
        self._on_rank_zero(lambda: write_metrics(self.folder.path, [*self._run.history.rows, row]))

    def _save_checkpoint(self, outputs: list[str] | None, is_best: bool, rolls_back: bool, is_awaited: bool) -> None:
        run, current, new_best = self._run, self._run.step.state_dict(), None
        if is_best and not run.history.provisional:
            kept = current if run.schedule.rolls_back else {"weights": current["weights"]}
            new_best = {"checkpoint": len(run.history.rows), **kept}
        if outputs is not None:
            self._on_rank_zero(lambda: self._write_lines(f"decode.output.0.{len(run.history.all_rows):05d}", outputs))
        self._rollback_is_due = rolls_back
        if is_awaited or rolls_back or not self._background.suits(current):
            self._commit(current, current["weights"], is_best, new_best)
            self._stop.note_saved()
            return
        name = params_name(len(run.history.all_rows))

        def write(copies: tuple[State, State | None, Weights], writers: Workers) -> None:
            state, best, weights = copies
            with explaining_write_errors(self.folder.path):
                self.folder.states.commit(state, best, writers)
                if writers.is_rank_zero:
                    self._record(state)
                    self._write_weights(name, weights)
                    self._publish(is_best)

        whole = run.step.parallelism.gathered(current["weights"])
        self._background.start((self._state(current, current["weights"]), new_best, whole), write)

    def _commit(
        self, trainer_state: dict[str, Any], validated: Weights | None, is_best: bool, new_best: State | None = None
    ) -> None:
        """`validated` are the weights of the history's newest checkpoint, if this save is for that one."""
        state = self._state(trainer_state, validated)
        with explaining_write_errors(self.folder.path):
            self.folder.states.commit(state, new_best, self._workers)
        self._on_rank_zero(lambda: self._record(state))
        self._save_validated(validated)
        self._on_rank_zero(lambda: self._publish(is_best))

    def _state(self, trainer_state: dict[str, Any], validated: Weights | None) -> State:
        state = {**self._header, **self._run.state_dict(trainer_state), **self._still_inherited()}
        return state | {"validated": validated, "rolls_back": self._rollback_is_due}

    def _still_inherited(self) -> State:
        return self._inherited if self._run.progress.updates == self._first_update else {}

    def _record(self, state: State) -> None:
        """Brings ``args.yaml`` and ``launches.jsonl`` up to a state that is committed."""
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
        except UserError:
            logger.warning("%s is damaged. The resume writes it again.", self.folder.path / CHECKSUMS_NAME)
            return
        for name, content in self._job.files.items():
            if name.startswith("vocab.") and listed.get(name) not in (None, checksum_of(content)):
                raise UserError(
                    f"The run in {self.folder.path} cannot be resumed: its data now gives another {name} than it was "
                    f"trained with. Restore {self.folder.scratch}, or choose another --output and add --finetune."
                )

    def _on_rank_zero(self, write: Callable[[], None]) -> None:
        self._workers.rank_zero_only(explaining_write_errors(self.folder.path)(write))

    def _save_validated(self, part: Weights | None) -> None:
        if self._workers.broadcast(part is not None):
            self._save_weights(params_name(len(self._run.history.all_rows)), part or {})

    def _save_weights(self, name: str, part: Weights) -> None:
        weights = self._run.step.parallelism.gathered(part)
        self._on_rank_zero(lambda: self._write_weights(name, weights))

    def _publish(self, is_best: bool) -> None:
        if rows := self._run.history.all_rows:
            self._best_link.point_to(params_name(self._run.monitored.best(rows)), is_best)
        write_metrics(self.folder.path, rows)
        if self._options.keep_last_params > 0:
            self._prune()

    def _prune(self) -> None:
        options, run = self._options, self._run
        keep = {0} if options.keep_initializations else set()
        # A provisional checkpoint may yet be dropped, so it must push out no file that would be needed without it.
        for rows in filter(None, (run.history.rows, run.history.all_rows)):
            keep.add(run.monitored.best(rows))
            keep.update(run.monitored.top(rows, options.average_best, "best"))
            keep.update(run.cache_metric.top(rows, options.cache_last_best_params, options.cache_strategy))
        old = set(range(len(run.history.all_rows) - options.keep_last_params + 1))
        self._weight_record.prune(map(params_name, old - keep))

    def _write_model_files(self) -> None:
        files = {**self._job.files, "version": __version__.encode()}
        if self._job.files:
            files[DATA_INFO_NAME] = "".join(f"{line}\n" for line in self._job.data_sizes).encode()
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
        dtype = self.recorded_arguments["dtype"]
        self._weight_record.save(name, weights if dtype == "float32" else copy_to_cpu(weights, getattr(torch, dtype)))


@torch.no_grad()
def restore_base_weights(base_weights: Mapping[str, Tensor], folder: Path) -> None:
    """A resume goes on with the run's copy, since the model that it began from may have changed."""
    if not weights_are_needed():
        return
    stored = load_weights(folder / BASE_NAME)
    for name, tensor in base_weights.items():
        if name not in stored or stored[name].shape != tensor.shape:
            raise UserError(f"{folder / BASE_NAME} belongs to another run: it has no such {name}. Copy it again.")
        tensor.copy_(stored[name])
