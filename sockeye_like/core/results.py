"""What decoding returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Translation:
    text: str
    #: A cost, so lower is better: by default the negative log-probability over the length, end symbol included.
    score: float
    #: The model's own units: words, or subword pieces
    tokens: tuple[str, ...]
    #: For each target factor, a token for each of `tokens`; and its negative log-probability
    factors: tuple[tuple[str, ...], ...] = ()
    factor_scores: tuple[float, ...] = ()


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
    #: None from an attention model that was trained without CTC
    words: tuple[Word, ...] | None
