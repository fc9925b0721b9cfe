"""What the library raises. Only the commands turn these into exit statuses."""

import contextlib
import pickle
import re
import signal
from collections.abc import Mapping, Sequence

from sockeye_like.core.results import Translation

_CALLBACKS_MARK = "_raised_by_a_callback"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class UserError(Exception):
    """The user's flags or files are wrong. The message names the cause and the remedy."""


class LinesFailed(UserError):
    """Some lines have no translation, as when their constraints cannot be met. All others were translated."""

    #: The translations of each line, best first. A line that failed has a blank one.
    results: Sequence[Sequence[Translation]]
    #: Why each of those failed, by its index in `results`
    causes: Mapping[int, str]

    def __init__(self, results: Sequence[Sequence[Translation]], causes: Mapping[int, str]) -> None:
        super().__init__(results, causes)
        self.results, self.causes = results, causes

    def __str__(self) -> str:
        first = min(self.causes)
        others = f" In all, {len(self.causes)} lines failed." if len(self.causes) > 1 else ""
        return f"Line {first + 1}: {self.causes[first]}.{others}"


class RunFailed(Exception):
    """A run cannot go on, for a known reason such as divergence or a full disk."""


class OutOfMemory(RunFailed):
    """The work does not fit, and cannot be cut any smaller."""


class Interrupted(KeyboardInterrupt):
    """A signal ended the work. Like Ctrl-C, it passes through ``except Exception``."""

    signal_number: int

    def __init__(self, signal_number: int, advice: str = "") -> None:
        super().__init__(signal_number, advice)
        self.signal_number = signal_number
        self.advice = advice

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signal_number).name}. {self.advice}".strip()


def mark_as_callbacks(error: BaseException) -> BaseException:
    """A callback's exception reaches the caller as itself, even from another process."""
    vars(error)[_CALLBACKS_MARK] = True
    return error


def is_callbacks(error: BaseException) -> bool:
    return _CALLBACKS_MARK in vars(error)


def pickled_error(error: BaseException) -> bytes | None:
    """For another process of the same program. Returns None for an exception that would not arrive as it is."""
    import cloudpickle

    # cloudpickle would copy a class of the main script, and no ``except`` there would match the copy.
    for dumps in (pickle.dumps, cloudpickle.dumps):
        with contextlib.suppress(Exception):
            if type(unpickled_error(content := dumps(error))) is type(error):
                return bytes(content)
    return None


def unpickled_error(content: bytes) -> BaseException:
    error: BaseException = pickle.loads(content)
    return error


def shown_as_text(message: str) -> str:
    """Messages quote the user's data, whose escape codes a terminal would obey. Tabs and line feeds stay."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", message)


def first_line(error: BaseException) -> str:
    """A library's reason, for the log."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
