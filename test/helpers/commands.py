"""Running a command within the test's own process."""

import importlib
import os
import shlex
import signal
from dataclasses import dataclass

import pytest

from sockeye_like.cli import command, file_sharing
from sockeye_like.process.lifecycle import STOP_SIGNALS
from test.helpers.processes import rank


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def lines(self):
        assert self.status == 0, self.err
        return self.out.split("\n")[:-1]

    @property
    def error(self):
        """The message of a command that has refused the user's input."""
        assert self.status == 2 and "Traceback" not in self.err, self.err
        return self.err[self.err.index("Error: ") :]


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


def as_launched(main, words, last_line=None):
    """Run a command as one of torchrun's workers.

    With `last_line`, the second worker dies after it, and the first in the middle of writing.
    """
    command.is_run_by_all_workers = lambda _: True
    run = file_sharing.SharedFileJob._round

    def dying(job, rows, work, done):
        if last_line and done.lines >= last_line:
            if not rank():
                with open(job._output, "ab") as file:
                    file.write(b"half a li")
            else:
                os._exit(9)
        run(job, rows, work, done)

    file_sharing.SharedFileJob._round = dying
    main(words.split())
