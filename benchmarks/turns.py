"""Trainers that stay alive and take turns of a few updates, so that all meet the same moods of a shared machine."""

import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

import torch

_ADDRESS = "BENCHMARK_SOCKET"


@dataclass(frozen=True)
class Turn:
    seconds: float
    tokens: float
    #: The peak so far, on the GPU if one is in use
    megabytes: float


class Player:
    """The trainer's side."""

    def __init__(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(os.environ[_ADDRESS])
        self._line = connection.makefile("rw")
        self._wait()

    def updated(self, tokens: float) -> None:
        self._tokens, self._updates_left = self._tokens + tokens, self._updates_left - 1
        if self._updates_left:
            return
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            megabytes = torch.cuda.max_memory_allocated() / 2**20
        turn = Turn(time.perf_counter() - self._start, float(self._tokens), megabytes)
        print(json.dumps(asdict(turn)), file=self._line, flush=True)
        self._wait()

    def _wait(self) -> None:
        order = self._line.readline()
        if not order:
            os._exit(0)
        self._updates_left, self._tokens, self._start = int(order), 0.0, time.perf_counter()


class Contestant:
    """The benchmark's side. Use `started`."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self._process = process
        self._log = log
        self.lines: list[TextIO] = []

    def take_turn(self, updates: int) -> Turn:
        for line in self.lines:
            print(updates, file=line, flush=True)
        replies = [line.readline() for line in self.lines]
        if not all(replies):
            self.fail()
        return Turn(**json.loads(replies[0]))

    def fail(self) -> None:
        self._process.wait()
        sys.exit(f"{self._process.args} has ended:\n{self._log.read_text()[-3000:]}")


@contextlib.contextmanager
def started(arguments: Sequence[object], environment: Mapping[str, str], workers: int = 1) -> Iterator[Contestant]:
    """Runs Python with `arguments`, which make a `Player` in each worker."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", workers] * (workers > 1)
    command = [sys.executable, *map(str, [*launcher, *arguments])]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(socket.create_server(str(folder / "socket"), family=socket.AF_UNIX))
        server.settimeout(1)
        log = stack.enter_context((folder / "log").open("w"))
        variables = {**os.environ, **environment, _ADDRESS: str(folder / "socket")}
        process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=variables))
        stack.callback(process.terminate)
        contestant = Contestant(process, folder / "log")
        while len(contestant.lines) < workers:
            if process.poll() is not None:
                contestant.fail()
            with contextlib.suppress(TimeoutError), server.accept()[0] as connection:
                contestant.lines.append(stack.enter_context(connection.makefile("rw")))
        yield contestant
