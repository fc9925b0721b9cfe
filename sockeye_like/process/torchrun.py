"""What torchrun has started: this command on every worker or not, and a new launch or a restart.

Only a new launch by the user wipes a run. torchrun does not count a change of members as a restart, and a rendezvous id
may be used again. So a run records each torchrun process that has started workers for it, and for which attempts.
"""

import contextlib
import hashlib
import json
import os
import re
import socket
import sys
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from sockeye_like.core.errors import UserError
from sockeye_like.storage.files import write_file
from sockeye_like.storage.run_settings import STATE_FOLDER_NAME

LAUNCHERS_NAME = "launchers.json"

ROLL_CALL_SECONDS = 30

_TORCHRUN = re.compile(r"(\S*/)?torchrun|(-m)?torch\.distributed\.(run|launch)|\S*/torch/distributed/run\.py")
_THIS_PROCESS = uuid.uuid4().hex


@dataclass(frozen=True)
class Attempt:
    """One start of this worker by torchrun."""

    #: Names the torchrun process. It stays the same while that lives, and never comes again.
    launcher: str
    name: str


def launch_folder() -> Path | None:
    """torchrun's temporary folder for this start of the workers on this machine."""
    # It makes LAUNCHER/attempt_N/RANK/error.json, with a random name first, and empties the rest at each start.
    folder = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    return folder if folder.name.startswith("attempt_") else None


def torchrun_command() -> list[str] | None:
    """The command line of the torchrun that has started this process, directly or through wrappers."""
    ancestors = _up_to_torchrun()
    return ancestors[-1].cmdline() if ancestors else None


def is_run_by_all_workers(words: Sequence[str]) -> bool:
    """Whether torchrun runs this very command on every worker. Its variables also reach whatever a worker starts."""
    if list(words) not in (sys.argv[1:], sys.argv[2:]) or not (ancestors := _up_to_torchrun()):
        return False
    *wrappers, torchrun = ancestors
    if not wrappers:
        return True
    # A process that has loaded torch is itself the worker, and has started this command as in a callback.
    return not any(map(_has_loaded_torch, wrappers)) and _roll_call(words, torchrun)


def current_attempt() -> Attempt | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    if launch_folder():
        folder = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parent
        with contextlib.suppress(OSError):
            if not (marker := folder / "sockeye_like_attempt").exists():
                marker.write_text(uuid.uuid4().hex)
            return Attempt(f"{socket.gethostname()}:{folder.parent.parent}", marker.read_text())
    parent, started = os.getppid(), ""
    with contextlib.suppress(psutil.Error):
        # Counted from the boot, so that setting the clock does not change it.
        started = str(round(100 * (psutil.Process(parent).create_time() - psutil.boot_time())))
    return Attempt(f"{socket.gethostname()}:{parent}:{started}", f"{_THIS_PROCESS}:{os.getpid()}")


def is_restart(output: Path) -> bool:
    """A worker on a node that has just joined cannot tell, so a launch is a restart if any worker says so."""
    attempt, recorded = current_attempt(), _recorded(output)
    if attempt and attempt.launcher in recorded:
        # Within one attempt, it is the user's script that trains a second time.
        return attempt.name not in recorded[attempt.launcher]
    return any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def record_attempts(output: Path, attempts: Iterable[Attempt | None]) -> None:
    present: dict[str, list[str]] = {}
    for attempt in filter(None, attempts):
        present.setdefault(attempt.launcher, []).append(attempt.name)
    if present:
        write_file(output / STATE_FOLDER_NAME / LAUNCHERS_NAME, json.dumps(_recorded(output) | present).encode())


def _up_to_torchrun() -> list[psutil.Process]:
    """This process's ancestors, the nearest first and torchrun last. Empty where it is not among them."""
    ancestors = psutil.Process().parents() if "WORLD_SIZE" in os.environ else []
    with contextlib.suppress(psutil.Error):
        for count, ancestor in enumerate(ancestors, 1):
            if any(map(_TORCHRUN.fullmatch, ancestor.cmdline())):
                return ancestors[:count]
    return []


def _has_loaded_torch(process: psutil.Process) -> bool:
    return psutil.LINUX and any("libtorch" in region.path for region in process.memory_maps())


def _roll_call(words: Sequence[str], torchrun: psutil.Process) -> bool:
    """Whether all workers of this machine run the command. A wrapper may give each its own, or run it on one rank."""
    if not (folder := launch_folder()):
        return True
    rank, count = os.environ["LOCAL_RANK"], int(os.environ["LOCAL_WORLD_SIZE"])
    command = hashlib.sha256(json.dumps([os.getcwd(), *words]).encode()).hexdigest()[:16]
    # A wrapper may run one command several times.
    call = f"{command}.{len(list(folder.glob(f'{command}.*.rank{rank}')))}"
    (folder / f"{call}.rank{rank}").touch()
    start = time.monotonic()
    while not (is_complete := len(list(folder.glob(f"{call}.rank*"))) == count):
        # torchrun may still be starting the others at first.
        if (waited := time.monotonic() - start) > ROLL_CALL_SECONDS or (
            waited > 2 and len(torchrun.children()) < count
        ):
            break
        time.sleep(0.1)
    # The first worker to know the result decides for all.
    with contextlib.suppress(FileExistsError):
        (folder / f"{call}.result").symlink_to("all" if is_complete else rank)
    if (result := os.readlink(folder / f"{call}.result")) not in ("all", rank):
        raise UserError(
            f"Several workers run this command, but not all {count} began it within {ROLL_CALL_SECONDS} seconds, so it "
            "cannot be shared out. Run it on all of them at once, or on one."
        )
    return result == "all"


def _recorded(output: Path) -> dict[str, list[str]]:
    try:
        return dict(json.loads((output / STATE_FOLDER_NAME / LAUNCHERS_NAME).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
