"""Where training states are kept: the interface that the trainer uses and its implementation."""

import contextlib
import logging
import pickle
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.storage.files import check_owned, copy_file, delete
from sockeye_like.storage.migrations import SHARDED_STATE_FORMAT, STATE_FORMAT, State, migrate_state
from sockeye_like.storage.run_settings import STATE_SERIAL
from sockeye_like.storage.weights import Damaged, load_tensors, save_tensors
from sockeye_like.training.distributed.workers import Workers

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

logger = logging.getLogger(__name__)


Result = TypeVar("Result")

_NO_PART: State = {"learner": {}, "validated": None}


class StateStore(Protocol):
    """Every worker calls `load` and `commit`, and the store decides which of them read and write.

    If either fails on one worker, it raises on all.
    """

    def paths(self) -> list[Path]:
        """The committed states, newest first. Their names start with ``state.``. One worker may call this alone."""

    def load(self) -> State | None:
        """The newest undamaged state, with this worker's part of it. None if nothing was ever committed.

        Its "best" has only the "checkpoint", and whether it "has_moments". The rest stays on disk.
        """

    def load_best(self) -> State:
        """This worker's part of the "best" of the state that was last loaded or committed."""

    def commit(self, state: State, new_best: State | None, workers: Workers) -> None:
        """Save atomically: after a crash, `load` gives either this state or the one before it.

        `state` has no "best": without a `new_best`, that of the last state is carried over.
        The tensors may be the live ones, so they are written before this returns, and not kept.
        It may run in another thread, and so communicates through `workers` alone. If rank zero holds the whole state,
        `workers` may have no other member.
        """


class StateFiles:
    """A `StateStore`. Rank zero writes each state as one file, which commits in one rename.

    Where the best checkpoint is an earlier one, the state has a second file, ``best.N.pt``, which is written
    before the commit. It is a copy, so that the two states on disk share no file.

    With a `mesh`, all workers first write their rows of a file's large tensors into a folder of the same name. Either
    kind of state can be loaded with any mesh, or with none.
    """

    def __init__(self, folder: Path, workers: Workers, mesh: "DeviceMesh | None" = None) -> None:
        self._folder, self._mesh = folder, mesh
        self._format = STATE_FORMAT if mesh is None else SHARDED_STATE_FORMAT
        self._workers = workers
        #: The files of the state that was last read or written, and so is known to be undamaged
        self._intact: list[Path] = []
        #: What a loaded state has as its "best", and the files that hold all of that, newest first
        self._best: State | None = None
        self._best_files: list[Path] = []

    def paths(self) -> list[Path]:
        return sorted(self._files("state"), key=_serial, reverse=True)

    def load(self) -> State | None:
        state = self._workers.rank_zero_only(self._read_newest)
        state = self._with_shards(state, self._intact[0] if state else None)
        small_entries = self._workers.broadcast(state | _NO_PART if state and self._workers.is_rank_zero else None)
        return state or small_entries

    def load_best(self) -> State:
        def read(path: Path) -> tuple[State, Path]:
            return {key: value for key, value in _read(path).items() if key in ("format", "best")}, path

        content, path = self._workers.rank_zero_only(lambda: self._from_best(read)) or (None, None)
        best: State = (self._with_shards(content, path) or {}).get("best", {})
        return best

    def commit(self, state: State, new_best: State | None, workers: Workers) -> None:
        if self._mesh is not None:
            # Each machine may know the folder by another path.
            path = self._folder / workers.broadcast_from_rank_zero(self._next_path).name
            if new_best and "moments" not in new_best:
                state, new_best = _save_shards(state, path, workers), _save_shards(new_best, _companion(path), workers)
            else:
                state, new_best = _save_shards({"state": state, "best": new_best}, path, workers).values()
        workers.rank_zero_only(lambda: self._write(state, new_best))

    def _with_shards(self, content: State | None, path: Path | None) -> State | None:
        """Rank zero has read `content` from `path`. If that is sharded, each worker of a mesh gets its part."""
        is_sharded = content is not None and content["format"] == SHARDED_STATE_FORMAT
        if not (sharded := self._workers.broadcast((content, _shards_of(path).name) if is_sharded and path else None)):
            return content
        from sockeye_like.training.distributed import shards

        run = self._workers.rank_zero_only if self._mesh is None else self._workers.on_all_ranks
        loaded: State | None = run(lambda: shards.load(sharded[0], self._folder / sharded[1], self._mesh))
        return loaded

    def _next_path(self) -> Path:
        earlier = self.paths()
        return self._folder / f"state.{_serial(earlier[0]) + 1 if earlier else 1:06d}.pt"

    def _files(self, kind: str, suffix: str = "pt") -> list[Path]:
        """Only files with the very names that a run gives count, and so not a user's ``state.2024.pt``."""
        found = self._folder.glob(f"{kind}.*.{suffix}")
        return [path for path in found if re.fullmatch(rf"{kind}\.{STATE_SERIAL}\.{suffix}", path.name)]

    def _read_newest(self) -> State | None:
        problems = []
        for path in self.paths():
            try:
                return self._open(path)
            except _Unreadable as error:
                problems.append(str(error))
                logger.warning("%s. Falling back to the state before it.", error)
        if problems:
            raise UserError(
                f"Every training state in {self._folder} is damaged: {'; '.join(problems)}. Restore one from a backup, "
                "or start again with another --output or with --overwrite-output. The weight files still work."
            )
        return None

    def _open(self, path: Path) -> State:
        state = migrate_state(_read(path))
        best, holder = state["best"], path
        if best and "weights" not in best:
            _check(holder := _companion(path))
        elif best:
            best = _summary(best)
        self._intact, self._best, self._best_files = [path, holder], best, [holder]
        return state | {"best": best}

    def _write(self, state: State, new_best: State | None) -> None:
        """Two states remain: the new one, and the last undamaged one to fall back on."""
        earlier, path = self.paths(), self._next_path()
        summary = _summary(new_best) if new_best else self._best
        best, holder = summary, _companion(path)
        if new_best and "moments" in new_best:
            # These are the tensors of the trainer state, so they take no room.
            best, holder = new_best, path
        elif new_best:
            save_tensors({"format": self._format, "best": new_best}, holder)
        elif best:
            self._from_best(lambda source: _copy(_check(source), holder))
        save_tensors({"format": self._format, **state, "best": best}, path)
        kept, self._intact = self._intact, [path, holder]
        self._best, self._best_files = summary, [holder] if new_best else [holder, *self._best_files[:1]]
        for old in (*earlier, *self._files("best")):
            if old not in (*kept, *self._intact):
                delete(old)
        for old in (*self._files("state", "shards"), *self._files("best", "shards")):
            if old.with_suffix(".pt") not in (*kept, *self._intact):
                _delete_shards(old)

    def _from_best(self, use: Callable[[Path], Result]) -> Result:
        for path in self._best_files:
            try:
                return use(path)
            except _Unreadable as error:
                logger.warning("%s.", error)
        raise RunFailed(
            f"The best checkpoint's training state is lost: {' and '.join(map(str, self._best_files))} cannot be read. "
            "Run the same command to resume from the last undamaged state."
        )


class _Unreadable(Exception):
    """A file of a state is damaged or cannot be read. The message names it."""


def _serial(path: Path) -> int:
    return int(path.name.split(".")[1])


def _companion(state: Path) -> Path:
    return state.with_name(state.name.replace("state", "best"))


def _shards_of(path: Path) -> Path:
    return path.with_suffix(".shards")


def _save_shards(content: State, path: Path, workers: Workers) -> State:
    from sockeye_like.training.distributed import shards

    workers.rank_zero_only(lambda: _delete_shards(_shards_of(path)))
    references: State = shards.save(content, _shards_of(path), workers)
    return references


def _delete_shards(folder: Path) -> None:
    check_owned(folder)
    if folder.exists():
        shutil.rmtree(folder)


def _copy(source: Path, path: Path) -> None:
    _delete_shards(_shards_of(path))
    for file in _shards_of(source).glob("[!.]*"):
        _shards_of(path).mkdir(exist_ok=True)
        copy_file(file, _shards_of(path) / file.name)
    copy_file(source, path)


def _summary(best: State) -> State:
    return {"checkpoint": best["checkpoint"], "has_moments": "moments" in best}


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (Damaged, pickle.UnpicklingError) as error:
        reason = error if isinstance(error, Damaged) else "it holds more than plain tensors"
        raise _Unreadable(f"{path} is damaged ({reason})") from error
    except OSError as error:
        raise _Unreadable(f"{path} cannot be read ({error.strerror})") from error


def _check(path: Path) -> Path:
    _read(path, device="meta")
    return path


def _read(path: Path, device: str = "cpu") -> State:
    with _reading(path):
        state = load_tensors(path, device)
        if not (isinstance(state, dict) and "format" in state):
            raise Damaged("it is no training state")
        if state["format"] == SHARDED_STATE_FORMAT:
            from sockeye_like.training.distributed import shards

            shards.check(_shards_of(path))
    if state["format"] > SHARDED_STATE_FORMAT:
        raise UserError(
            f"{path} has format {state['format']}, but this release reads up to {SHARDED_STATE_FORMAT}. Upgrade."
        )
    return state
