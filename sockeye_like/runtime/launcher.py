"""Telling a restart by torchrun or Slurm from a new launch by the user, so that only the latter wipes a run.

torchrun does not count a change of members as a restart, and a rendezvous id may be used again. So a run records each
torchrun process that has started workers for it, and for which of its attempts.
"""

import contextlib
import json
import os
import socket
import sys
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from sockeye_like.config.resuming import STATE_FOLDER_NAME
from sockeye_like.runtime.files import write_file

LAUNCHERS_NAME = "launchers.json"

_THIS_PROCESS = uuid.uuid4().hex


@dataclass(frozen=True)
class Attempt:
    """One start of this worker by torchrun."""

    #: The same for as long as that torchrun process lives, and never again
    launcher: str
    name: str


def launch_folder() -> Path | None:
    """torchrun's temporary folder for this start of the workers on this machine."""
    # It makes LAUNCHER/attempt_N/RANK/error.json, with a random name first, and empties the rest at each start.
    folder = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    return folder if folder.name.startswith("attempt_") else None


def is_torchruns_command(words: Sequence[str]) -> bool:
    """Whether torchrun has started this very command. Its variables also reach whatever a worker starts or calls."""
    if "WORLD_SIZE" not in os.environ or list(words) not in (sys.argv[1:], sys.argv[2:]):
        return False
    try:
        parent = Path(f"/proc/{os.getppid()}/cmdline").read_bytes().split(b"\0")
    except OSError:
        return False
    return any(word.endswith((b"torchrun", b"torch.distributed.run")) for word in parent[:4])


def own_attempt() -> Attempt | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    if launch_folder():
        folder = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parent
        with contextlib.suppress(OSError):
            if not (marker := folder / "sockeye_like_attempt").exists():
                marker.write_text(uuid.uuid4().hex)
            return Attempt(f"{socket.gethostname()}:{folder.parent.parent}", marker.read_text())
    parent, started = os.getppid(), ""
    with contextlib.suppress(OSError):
        started = Path(f"/proc/{parent}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    return Attempt(f"{socket.gethostname()}:{parent}:{started}", f"{_THIS_PROCESS}:{os.getpid()}")


def is_restart(output: Path) -> bool:
    """As far as this worker can tell. One on a node that has just joined cannot, so it is a restart if any says so."""
    attempt, recorded = own_attempt(), _recorded(output)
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


def _recorded(output: Path) -> dict[str, list[str]]:
    try:
        return dict(json.loads((output / STATE_FOLDER_NAME / LAUNCHERS_NAME).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
