"""Running a command within the test's own process."""

import importlib
import shlex
import signal
from dataclasses import dataclass

import pytest

from sockeye_like.process.lifecycle import STOP_SIGNALS


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def lines(self):
        assert self.status == 0, self.err
        return self.out.split("\n")[:-1]


def run_command(capsys, line):
    name, *words = shlex.split(line)
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    capsys.readouterr()
    try:
        with pytest.raises(SystemExit) as ending:
            importlib.import_module(f"sockeye_like.{name}").main(words)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return Result(ending.value.code, *capsys.readouterr())
