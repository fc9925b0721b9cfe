"""What several of pytest's workers need, and only the first of them makes."""

import fcntl
import os
import shutil
from pathlib import Path


def made_once(tmp_path_factory, name, make):
    """A folder that `make` has filled. `.ci/run` names a place in TEST_SHARED_FOLDER for all its calls of pytest."""
    own = tmp_path_factory.getbasetemp()
    # Under xdist, each worker has a folder within that of the whole session.
    root = Path(os.getenv("TEST_SHARED_FOLDER") or (own.parent if own.name.startswith("popen-") else own))
    folder, done = root / name, root / f"{name}.done"
    with (root / f"{name}.lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            done.touch()
    return folder
