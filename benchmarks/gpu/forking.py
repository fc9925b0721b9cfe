"""Starts a rehearsal's parts from a server that has imported torch, which would be a third of their time."""

import importlib
import multiprocessing
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness import ROOT

_PRELOADED = ["torch._dynamo", "sockeye_like.training.run", "benchmarks.gpu.bench"]


class Forked:
    """Runs `bench.py`, and has what the runner needs of `subprocess.Popen`."""

    def __init__(self, words: Sequence[str], variables: Mapping[str, str], output: Path) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        output.touch()
        process = context.Process(target=_run, args=(words, variables, output))
        process.start()
        self._process, self.pid, self.kill, self.wait = process, process.pid, process.kill, process.join

    def poll(self) -> int | None:
        return self._process.exitcode


def _run(words: Sequence[str], variables: Mapping[str, str], output: Path) -> None:
    descriptor = os.open(output, os.O_WRONLY)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    os.chdir(ROOT)
    os.environ.update(variables)
    sys.path[:0] = variables["PYTHONPATH"].split(os.pathsep)
    # A child inherits the way in which it was started.
    multiprocessing.set_start_method(None, force=True)
    importlib.import_module("torch").set_num_threads(int(variables["OMP_NUM_THREADS"]))
    importlib.import_module("benchmarks.gpu.bench").main(*words)
