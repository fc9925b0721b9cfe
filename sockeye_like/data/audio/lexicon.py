"""A lexicon: on each line a word and the units that spell it, or a word alone."""

import logging
import re

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.statistics import describe_dropped
from sockeye_like.data.audio.units import Units, composed
from sockeye_like.data.lines import read_entry_lines, split_tokens

logger = logging.getLogger(__name__)

#: As the CMU dictionary has them
_COMMENT, _VARIANT = ";;;", re.compile(r"(?<=.)\(\d+\)$")


def read_lexicon(path: str, encoding: str, units: Units) -> list[tuple[str, tuple[int, ...]]]:
    entries, unspellable = list[tuple[str, tuple[int, ...]]](), list[int]()
    for number, line in enumerate(read_entry_lines(path, encoding), 1):
        if (fields := split_tokens(composed(line))) and not line.startswith(_COMMENT):
            word = _VARIANT.sub("", fields[0])
            labels = units.vocabulary.encode(fields[1:]) or units.encode(word)
            if units.special.unknown in labels or not labels:
                unspellable.append(number)
            else:
                entries.append((word, tuple(labels)))
    if not entries:
        raise UserError(
            f"{path}: the model's units, such as {units.examples}, cannot form any of its entries. "
            "A line is a word and its units, or a word alone; case matters."
        )
    if unspellable:
        logger.warning("%s: %s.", path, describe_dropped({"with units that the model lacks": unspellable}))
    return entries
