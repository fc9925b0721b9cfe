"""The kinds of value that flags take, and their upper limits. Each kind reads text, YAML and Python values alike.

The limits lie far above real use. They turn a slip of the keyboard into an error, in place of an overflow or a wait.
"""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

TRUTHS = dict.fromkeys("true t yes y on 1".split(), True) | dict.fromkeys("false f no n off 0".split(), False)

_NAMES_BY_LIMIT = {
    20: "length_penalty_alpha",
    1000: "profile frequency_masks time_masks conformer_kernel_size predictor_context max_output_length_num_stds",
    2000: "num_layers",
    4096: "threads loader_workers max_processes transformer_attention_heads transformer_key_value_heads "
    "subsampling_channels",
    10_000: "beam_size nbest_size lora_rank k",
    100_000: "transformer_model_size num_embed source_factors_num_embed target_factors_num_embed "
    "pad_vocab_to_multiple_of max_piece_seconds",
    10**6: "max_seq_len max_output_length transformer_feed_forward_num_hidden update_interval "
    "batches_per_update batch_sentences_multiple_of worker_timeout",
    10**7: "subword_vocab_size",
    10**9: "batch_size global_batch_size batch_frames chunk_size",
}
LIMITS = {name: limit for limit, names in _NAMES_BY_LIMIT.items() for name in names.split()}
#: The limits of all other numbers: whole ones must fit 64 bits with room to spare, and real ones float32.
_ANY_COUNT, _ANY_NUMBER = 10**18, 1e38
_WITHOUT_LIMIT = ("seed", "gradient_norm_order", "gradient_clipping_threshold", "max_duration")


@dataclass(frozen=True)
class Kind:
    parse: Callable[[Any], Any]
    metavar: str
    #: How many words follow the flag, in argparse's terms.
    nargs: str | None = None
    #: What the flag means with no word after it, where it may stand alone
    alone: Any = None
    is_input: bool = False
    may_be_folder: bool = False
    #: It names a folder that is read, or a model on the hub.
    is_input_folder: bool = False
    is_output: bool = False


def _text(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        raise ValueError("takes a single value")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def integer(least: int | None = None, most: int | None = None) -> Kind:
    def parse(value: Any) -> int:
        text = _text(value)
        try:
            number = int(text)
        except ValueError:
            raise ValueError(f"takes a whole number, not {text!r}") from None
        if least is not None and number < least:
            raise ValueError(f"must be at least {least}, not {number}")
        if most is not None and number > most:
            raise ValueError(f"must be at most {most}, not {number}")
        return number

    return Kind(parse, "N")


def real(rule: str = "", holds: Callable[[float], bool] = math.isfinite) -> Kind:
    def parse(value: Any) -> float:
        text = _text(value)
        try:
            number = float(text)
        except ValueError:
            raise ValueError(f"takes a number such as 0.5 or 1e-3, not {text!r}") from None
        if not (math.isfinite(number) and holds(number)):
            raise ValueError(f"must be {rule or 'finite'}, not {text}")
        return number

    return Kind(parse, "X")


def choice(*names: str) -> Kind:
    def parse(value: Any) -> str:
        if _text(value) not in names:
            raise ValueError(f"takes one of {', '.join(names)}, not {_text(value)!r}")
        return _text(value)

    return Kind(parse, "{" + ",".join(names) + "}")


def choice_or_none(*names: str) -> Kind:
    """The word none switches off what an argument file has chosen."""
    named = choice(*names, "none")
    return Kind(lambda value: None if named.parse(value) == "none" else named.parse(value), named.metavar)


def one_of(*numbers: int) -> Kind:
    named = choice(*map(str, numbers))
    return Kind(lambda value: int(named.parse(value)), named.metavar)


def letters(allowed: str) -> Kind:
    def parse(value: Any) -> str:
        if set(_text(value)) - set(allowed):
            raise ValueError(f"takes only the letters {', '.join(allowed)}, not {_text(value)!r}")
        return _text(value)

    return Kind(parse, "STEPS")


def pair(kind: Kind) -> Kind:
    """``a:b`` for source:target or encoder:decoder. A single value fills both."""

    def parse(value: Any) -> tuple[Any, Any]:
        parts = list(value) if isinstance(value, list | tuple) else _text(value).split(":")
        if len(parts) not in (1, 2):
            raise ValueError(f"takes one value or two (a:b), not {len(parts)}")
        first, second = (None if part is None else kind.parse(part) for part in (parts[0], parts[-1]))
        return first, second

    return Kind(parse, f"{kind.metavar}[:{kind.metavar if len(kind.metavar) < 6 else '...'}]")


def several(kind: Kind) -> Kind:
    def parse(value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        if any(item is None for item in items):
            raise ValueError("has an empty item in its list")
        return tuple(map(kind.parse, items))

    return replace(kind, parse=parse, nargs="+", alone=None)


def optional(kind: Kind, alone: Any) -> Kind:
    return Kind(kind.parse, kind.metavar, "?", alone)


def _truth(value: Any) -> bool:
    text = _text(value).lower()
    if text not in TRUTHS:
        raise ValueError(f"takes true or false, not {text!r}")
    return TRUTHS[text]


def _path(value: Any) -> str:
    # A control character comes from a script with Windows line ends, or from "runs\new" in YAML's double quotes.
    if not _text(value) or min(_text(value)) < " ":
        raise ValueError(f"takes a path, not {_text(value)!r}")
    return os.path.expanduser(_text(value))


def _input_path(value: Any) -> str:
    """The pipe of a shell's ``<(...)`` is open in torchrun, which does not hand it on to its workers."""
    path = _path(value)
    if path.startswith("/dev/fd/") and "TORCHELASTIC_RUN_ID" in os.environ and not os.path.exists(path):
        return f"/proc/{os.getppid()}/fd/{os.path.basename(path)}"
    return path


def _encoding(value: Any) -> str:
    try:
        "a".encode(_text(value))
    except LookupError:
        raise ValueError(f"takes a text encoding such as utf-8, utf-16 or cp1252, not {_text(value)!r}") from None
    return _text(value)


def _pattern(value: Any) -> str:
    import regex

    try:
        regex.compile(_text(value))
    except (regex.error, RecursionError) as error:
        raise ValueError(f"takes a regular expression, but in {_text(value)!r}: {error}") from None
    return _text(value)


def assigned_values(text: str) -> dict[str, str]:
    """Reads ``NAME=VALUE,...``. A comma that no ``NAME=`` follows is part of a value, as in ``DEVICES=0,1``."""
    parts = [part.partition("=") for part in re.split(r",\s*(?=[A-Za-z_][\w.-]*=)", text)]
    if "\0" in text or not all(name and equals and "," not in name for name, equals, _ in parts):
        raise ValueError(f"takes NAME=VALUE[,NAME=VALUE...], not {text!r}")
    return {name: value for name, _, value in parts}


def _assignments(value: Any) -> str:
    assigned_values(_text(value))
    return _text(value)


SWITCH = Kind(_truth, "true|false", "?", alone=True)
NAME = Kind(_text, "NAME")
TEXT = Kind(_text, "TEXT")
PATTERN = Kind(_pattern, "REGEX")
PATH = Kind(_path, "PATH")
INPUT_FILE = Kind(_input_path, "FILE", is_input=True)
FILE_OR_FOLDER = Kind(_path, "FILE|DIR", is_input=True, may_be_folder=True)
OUTPUT_FILE = Kind(_path, "FILE", is_output=True)
INPUT_FOLDER = Kind(_path, "DIR", is_input_folder=True)
FOLDER = Kind(_path, "DIR")
ENCODING = Kind(_encoding, "NAME")
ASSIGNMENTS = Kind(_assignments, "NAME=VALUE,...")
POSITIVE = real("above 0", lambda number: number > 0)
NOT_NEGATIVE = real("at least 0", lambda number: number >= 0)
_FINITE_ORDER = real("at least 1, or inf", lambda order: order >= 1)
NORM_ORDER = Kind(lambda value: math.inf if _text(value) in ("inf", ".inf") else _FINITE_ORDER.parse(value), "P")
FRACTION = real("at least 0 and below 1", lambda number: 0 <= number < 1)
SHARE = real("from 0 to 1", lambda share: 0 <= share <= 1)
POSITIVE_SHARE = real("above 0 and at most 1", lambda share: 0 < share <= 1)


def check_limit(name: str, value: Any) -> None:
    """Raise ValueError if a number is above the limit of the setting `name`."""
    for number in value if isinstance(value, tuple) else [value]:
        if isinstance(number, int | float) and name not in _WITHOUT_LIMIT:
            limit = LIMITS.get(name, _ANY_COUNT if isinstance(number, int) else _ANY_NUMBER)
            if number > limit:
                raise ValueError(f"must be at most {limit:,}, not {number:,}")


def limit_sentence(name: str) -> str:
    """The words that the flag's help ends with."""
    return f" At most {LIMITS[name]:,}." if name in LIMITS else ""
