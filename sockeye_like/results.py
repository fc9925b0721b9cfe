"""What decoding returns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Translation:
    text: str
    #: A cost, so lower is better: by default the negative log-probability over the length, end symbol included.
    score: float
    #: The model's own units: words, or subword pieces
    tokens: tuple[str, ...]
