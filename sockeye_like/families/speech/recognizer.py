"""All that transcribing knows of a speech model, whether it is ours or pretrained."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import regex
import torch
from numpy.typing import NDArray
from torch import Tensor

from sockeye_like.audio.sound import Samples
from sockeye_like.core.languages import CHINESE_OR_JAPANESE
from sockeye_like.core.results import Word
from sockeye_like.families.speech.options import RecognitionOptions
from sockeye_like.search.alignment import Spans
from sockeye_like.tokenizers.units import Units

#: Each word, with the places of its first and its last label
Words = Sequence[tuple[str, int, int]]

_BEFORE_A_CHARACTER = regex.compile(f"(?<=[{CHINESE_OR_JAPANESE}ー。、，！？])(?=[{CHINESE_OR_JAPANESE}])")


@dataclass(frozen=True)
class SpeechTraits:
    #: None for a model of stored features, whose frames have `bins` values
    sample_rate: int | None
    bins: int
    #: How long a piece of a long recording may be, by default
    piece_seconds: float
    #: From one encoder frame to the next
    seconds_a_step: float
    has_times: bool
    #: The classes of its CTC output, if it has one
    ctc_units: Units | None
    #: Of a model that can stream
    latency: float | None = None
    takes_language: bool = False


@dataclass(frozen=True)
class SpeechHypothesis:
    """Of one piece of a recording."""

    text: str
    #: Where the model has marked them, from the start of the piece. None where it cannot tell.
    words: list[Word] | None
    score: float
    #: CTC's (frames, classes) log-probabilities
    posteriors: Tensor | None = None
    #: As those of a `Sound`
    warning: str | None = None
    language: str | None = None


class SpeechDecoder(Protocol):
    def decode(self, inputs: Sequence[NDArray[Any]], at_each_step: Callable[[], None] = ...) -> list[SpeechHypothesis]:
        """None of them may be empty. They are batched by length, and come back in order."""


class SpeechRecognizer(Protocol):
    @property
    def traits(self) -> SpeechTraits: ...

    def move_to(self, device: torch.device) -> None: ...

    def input_of(self, samples: Samples) -> NDArray[Any]:
        """From samples at its rate. It is empty if they are too few."""

    def recognition(self, options: RecognitionOptions) -> SpeechDecoder:
        """It refuses what this model cannot do."""


def timed_words(
    words: Words, spans: Spans, probabilities: Sequence[float], seconds_a_step: float, start: float = 0.0
) -> list[Word]:
    """`spans` and `probabilities` are those of the labels. Frame 0 begins at `start` seconds."""
    return [
        Word(
            text=text,
            start=round(start + spans[first][0] * seconds_a_step, 3),
            end=round(start + (spans[last][1] + 1) * seconds_a_step, 3),
            confidence=round(min(probabilities[first : last + 1]), 3),
        )
        for word in words
        for text, first, last in in_characters(*word)
    ]


def in_characters(text: str, first: int, last: int) -> Words:
    """In Chinese and Japanese a whole sentence is one "word". Its characters share out its labels."""
    signs, labels = _BEFORE_A_CHARACTER.split(text), last + 1 - first
    if (count := min(len(signs), labels)) < 2:
        return [(text, first, last)]
    parts = ["".join(signs[part * len(signs) // count : (part + 1) * len(signs) // count]) for part in range(count)]
    starts = [first]
    for done, characters in enumerate(itertools.accumulate(map(len, parts)), 1):
        # By length, but with at least one label for each
        starts.append(min(max(first + characters * labels // len(text), starts[-1] + 1), last + 1 - (count - done)))
    return [(part, start, end - 1) for part, (start, end) in zip(parts, itertools.pairwise(starts), strict=True)]


def text_of(words: Words) -> str:
    return " ".join(text for text, *_ in words)


def in_batches(
    inputs: Sequence[NDArray[Any]], size: int, run: Callable[..., list[SpeechHypothesis]]
) -> list[SpeechHypothesis]:
    """`run` gets lists of inputs of like length."""
    order, found = sorted(range(len(inputs)), key=lambda index: len(inputs[index])), dict[int, SpeechHypothesis]()
    for rows in (order[start : start + size] for start in range(0, len(order), size)):
        found.update(zip(rows, run([inputs[row] for row in rows]), strict=True))
    return [found[index] for index in range(len(inputs))]
