"""Joining the texts of a recording's pieces as their script would."""

import itertools
from collections.abc import Iterable

import regex

from sockeye_like.data.text.scripts import UNSPACED, unspaced_characters

#: How many characters on each side of a cut tell its script, so that a number or a name there does not decide
_CONTEXT = 8
_SPACED_LETTERS = regex.compile(rf"(?:(?![{UNSPACED}])[\p{{L}}\p{{N}},.;:!?]){{2}}")
_SPACE_IN_UNSPACED_TEXT = regex.compile(f"(?<=[{UNSPACED}]) (?=[{UNSPACED}])")
#: A space after every so many characters is one between words. Phrases are longer.
_LONGEST_MEAN_WORD = 4


def joined_texts(texts: Iterable[str]) -> str:
    """Chinese, Japanese, Thai and their like get no space, unless the model puts one after each of their words."""
    parts = [text for text in texts if text]
    spaces = sum(len(_SPACE_IN_UNSPACED_TEXT.findall(part)) for part in parts)
    if not parts or _LONGEST_MEAN_WORD * spaces >= sum(map(unspaced_characters, parts)):
        return " ".join(parts)
    return parts[0] + "".join(_separator(before, after) + after for before, after in itertools.pairwise(parts))


def _separator(before: str, after: str) -> str:
    is_unspaced = unspaced_characters(before[-_CONTEXT:]) and unspaced_characters(after[:_CONTEXT])
    return "" if is_unspaced and not _SPACED_LETTERS.match(before[-1] + after[0]) else " "
