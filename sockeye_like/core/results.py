"""What decoding returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True, kw_only=True)
class Translation:
    text: str
    #: A cost, so lower is better: by default the negative log-probability over the length, end symbol included.
    score: float
    #: The model's units: words, or subword pieces
    tokens: tuple[str, ...]
    #: For each target factor, a token for each of `tokens`; and its negative log-probability
    factors: tuple[tuple[str, ...], ...] = ()
    factor_scores: tuple[float, ...] = ()
    #: The checks that it fails, such as "omission" or "number"
    faults: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Word:
    text: str
    #: In seconds from the start of the audio file or array
    start: float
    end: float
    #: The model's probability for the least likely of the word's units, from 0 to 1
    confidence: float | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True)
class Transcription:
    text: str
    #: A cost, so lower is better: the negative log-probability that the search has found for the text
    score: float
    #: None where the model gives no times, as an attention model without CTC
    words: tuple[Word, ...] | None
    #: The spoken language, which only Whisper tells
    language: str | None = None


def by_rank(nbest_lists: Sequence[Sequence[Item]]) -> Iterator[list[Item]]:
    """For each rank, the entry of each list. A list that is too short gives its last, and no lists give one rank."""
    for rank in range(max(map(len, nbest_lists), default=1)):
        yield [nbest[min(rank, len(nbest) - 1)] for nbest in nbest_lists]
