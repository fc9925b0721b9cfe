"""Copying a pipe to a temporary file, for text that is read several times and by every worker."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import portalocker

from sockeye_like.core.errors import UserError
from sockeye_like.process.torchrun import launch_folder


@contextlib.contextmanager
def copies_of_pipes(paths: Iterable[str]) -> Iterator[dict[str, str]]:
    """Maps each pipe among `paths` to its copy. The workers of one machine share a pipe, so they share the copy."""
    pipes = [path for path in dict.fromkeys(paths) if _is_pipe(path)]
    if not pipes:
        yield {}
        return
    shared = launch_folder()
    if not shared and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UserError(f"{pipes[0]} is a pipe, which workers can share only under torchrun. Save it as a file.")
    with contextlib.ExitStack() as stack:
        folder = shared or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sockeye-like-")))
        copies = {path: folder / f"pipe.{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}" for path in pipes}
        for copy in copies.values():
            stack.callback(copy.unlink, missing_ok=True)
        with (folder / "pipes.lock").open("w") as lock:
            portalocker.lock(lock, portalocker.LOCK_EX)
            _copy_all({path: copy for path, copy in copies.items() if not copy.exists()})
        yield {path: str(copy) for path, copy in copies.items()}


def _is_pipe(path: str) -> bool:
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _copy_all(copies: dict[str, Path]) -> None:
    """Each pipe gets a thread, since one program may be writing to all of them in turn."""
    failures: list[str] = []

    def copy_pipe(path: str, copy: Path) -> None:
        try:
            with open(path, "rb") as pipe, copy.with_suffix(copy.suffix + ".partial").open("wb") as file:
                shutil.copyfileobj(pipe, file)
            os.replace(file.name, copy)
        except OSError as error:
            failures.append(f"Cannot copy the pipe {path} to {copy.parent}: {error.strerror}. TMPDIR sets that place.")

    threads = [threading.Thread(target=copy_pipe, args=pair, daemon=True) for pair in copies.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise UserError(failures[0])
