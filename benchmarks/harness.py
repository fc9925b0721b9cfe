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

from sockeye_like.training.checkpoint.history import read_metrics

ROOT = Path(__file__).resolve().parent.parent
FIRST_RELEASE, LAST_RELEASE = "bbca146", "7320a8a"
SOCKEYE_VERSION = "3.1.34"
#: What the train command sets for itself, and a program that calls `train` must be started with
AS_THE_COMMAND = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "2147483647",
    "THP_MEM_ALLOC_ENABLE": "1",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}


def peer_folder(name: str, version: str) -> Path:
    return ROOT / ".peers" / f"{name}-{version}"


def tree_of(commit: str) -> Path:
    folder = peer_folder("sockeye_like", commit)
    if not folder.is_dir():
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def release_environment(commit: str = LAST_RELEASE) -> dict[str, str]:
    """It keeps the working folder, which is this checkout, off the path."""
    return {"PYTHONPATH": str(tree_of(commit)), "PYTHONSAFEPATH": "1"}


def sockeye_environment(version: str = SOCKEYE_VERSION) -> dict[str, str]:
    return _peer("sockeye", version, bare=["numpy==1.23.5"] if version.startswith("3.0") else [])


def eole_environment() -> dict[str, str]:
    needed = ["pydantic", "pyonmttok", "safetensors", "configargparse", "tokenizers"]
    return _peer("eole", "0.6.4", bare=["torch-optimi"], whole=needed)


def faster_whisper_environment() -> dict[str, str]:
    return _peer("faster_whisper", "1.2.1", bare=[])


def _peer(name: str, version: str, bare: Sequence[str], whole: Sequence[str] = ()) -> dict[str, str]:
    """A peer in a folder of its own, without its pinned dependencies, so that it runs on our torch."""
    folder = peer_folder(name, version)
    if not (folder / name).is_dir():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(folder)]
        if whole:
            subprocess.run([*install, *whole], check=True)
        subprocess.run([*install, "--no-deps", f"{name}=={version}", *bare], check=True)
    return {"PYTHONPATH": str(folder)}


@dataclass(frozen=True)
class Finished:
    seconds: float
    #: Of the largest process
    peak_megabytes: float
    output: str
    #: Unlike `seconds`, it leaves out waiting for a core.
    processor_seconds: float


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
    return Finished(seconds, usage.ru_maxrss / 1024, text, usage.ru_utime + usage.ru_stime)


def train_preset(preset: str, flags: Sequence[object], model: Path) -> float:
    """Returns the minutes that the run has taken over all launches."""
    run_python(["-m", "sockeye_like.train", "--config", preset, *flags, "-o", model, "--use-cpu"])
    return float(read_metrics(model)[-1]["time-elapsed"]) / 60


def corpus_file(folder: Path, name: str) -> Path:
    for path in (folder / name, folder / f"{name}.gz"):
        if path.exists():
            return path
    sys.exit(f"{folder} has neither {name} nor {name}.gz.")


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows)), sep="\n", flush=True)


def machine() -> str:
    details = Path("/proc/cpuinfo").read_text()
    name, family = (re.search(rf"^{key}\s*: (.*)", details, re.MULTILINE) for key in ("model name", "cpu family"))
    cpu = f"{name[1]} (family {family[1]})" if name and family else platform.machine()
    return f"{cpu}, {len(os.sched_getaffinity(0))} cores, torch {importlib.metadata.version('torch')}"
