"""Keeping tokens and passwords out of what a run stores, since model folders are passed around."""

import itertools
import re
from collections.abc import Sequence

from sockeye_like.config.kinds import assigned_values

HIDDEN = "***"

_NAME = r"(?:TOKEN|KEY|SECRET|PASS|PASSWORD|PASSWD|CREDENTIALS?|AUTH)(?:[_-][\w-]*)?"
#: The value of an assignment ends where the next one of --env begins.
_ASSIGNMENT = re.compile(rf"({_NAME}=).*?(?=,\s*[A-Za-z_][\w.-]*=|\Z)", re.IGNORECASE | re.DOTALL)
_FLAG = re.compile(rf"--[\w-]*{_NAME}", re.IGNORECASE)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def masked(text: str) -> str:
    return _LOGIN_IN_URL.sub(HIDDEN, _ASSIGNMENT.sub(rf"\1{HIDDEN}", text))


def masked_words(words: Sequence[str]) -> list[str]:
    """The command line of a user's script may also have flags such as ``--api-key``."""
    pairs = itertools.pairwise(["", *words])
    return [HIDDEN if _FLAG.fullmatch(before) and not word.startswith("--") else masked(word) for before, word in pairs]


def without_secrets(assignments: str | None) -> str | None:
    """The value of --env. A masked assignment would be taken literally by ``--config args.yaml``, so it is left out."""
    parts = map("=".join, assigned_values(assignments).items()) if assignments else ()
    return ",".join(part for part in parts if masked(part) == part) or None
