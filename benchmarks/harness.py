"""What the benchmarks share: the peers, measured child processes, and a line about the machine."""

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def sockeye_environment(version: str = "3.1.34") -> dict[str, str]:
    """Sockeye in a folder of its own, without its pinned dependencies, so that it runs on our torch."""
    folder = ROOT / ".peers" / f"sockeye-{version}"
    if not (folder / "sockeye").is_dir():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder)]
        old_numpy = ["numpy==1.23.5"] if version.startswith("3.0") else []
        subprocess.run([*install, f"sockeye=={version}", *old_numpy], check=True)
    return {"PYTHONPATH": str(folder)}


@dataclass(frozen=True)
class Finished:
    seconds: float
    #: Of the largest process
    peak_megabytes: float
    output: str


def run_python(arguments: Sequence[object], environment: Mapping[str, str] | None = None) -> Finished:
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=output, stderr=output, env={**os.environ, **(environment or {})})
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if child.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{text[-3000:]}")
    return Finished(seconds, usage.ru_maxrss / 1024, text)


def corpus_file(folder: Path, name: str) -> Path:
    for path in (folder / name, folder / f"{name}.gz"):
        if path.exists():
            return path
    sys.exit(f"{folder} has neither {name} nor {name}.gz.")


def machine() -> str:
    details = Path("/proc/cpuinfo").read_text()
    name, family = (re.search(rf"^{key}\s*: (.*)", details, re.MULTILINE) for key in ("model name", "cpu family"))
    cpu = f"{name[1]} (family {family[1]})" if name and family else platform.machine()
    return f"{cpu}, {len(os.sched_getaffinity(0))} cores, torch {importlib.metadata.version('torch')}"
