"""Keeping secrets out of stored settings and command lines."""

import itertools
import re
from collections.abc import Sequence

from sockeye_like.config.kinds import assigned_values

HIDDEN = "***"
#: ``--transformer-key-value-heads`` holds no secret.
_NAME = r"(?:TOKEN|KEY(?!-VALUE-HEADS)|SECRET|PASS|PASSWORD|PASSWD|CREDENTIALS?|AUTH)(?:[_-][\w-]*)?"
#: The value of an assignment ends where the next one of --env begins.
_ASSIGNMENT = re.compile(rf"({_NAME}=).*?(?=,\s*[A-Za-z_][\w.-]*=|\Z)", re.IGNORECASE | re.DOTALL)
_FLAG = re.compile(rf"--[\w-]*{_NAME}", re.IGNORECASE)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def masked_secrets(text: str) -> str:
    return _LOGIN_IN_URL.sub(HIDDEN, _ASSIGNMENT.sub(rf"\1{HIDDEN}", text))


def masked_words(words: Sequence[str]) -> list[str]:
    """Hide the secrets in a command line. That of a user's script may have flags such as ``--api-key``."""
    pairs = itertools.pairwise(["", *words])
    return [
        HIDDEN if _FLAG.fullmatch(before) and not word.startswith("--") else masked_secrets(word)
        for before, word in pairs
    ]


def without_secrets(assignments: str | None) -> str | None:
    """The value of --env without its secret variables, since ``--config args.yaml`` would take a mask literally."""
    parts = map("=".join, assigned_values(assignments).items()) if assignments else ()
    return ",".join(part for part in parts if masked_secrets(part) == part) or None
