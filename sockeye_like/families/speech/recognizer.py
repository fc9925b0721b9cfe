"""All that transcribing knows of a speech model, whether it is native or pretrained."""

import abc
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import regex
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sockeye_like.audio.features import Features
from sockeye_like.audio.sound import Samples
from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import CHINESE_OR_JAPANESE, plain_code
from sockeye_like.core.results import Transcription, Word
from sockeye_like.families.speech.search_options import RecognitionOptions
from sockeye_like.search.alignment import Spans
from sockeye_like.tokenizers.units import Units

#: Each word, with the places of its first and its last label
Words = Sequence[tuple[str, int, int]]
#: Takes CTC's (frames, classes) log-probabilities, and the second at which they begin
KeepPosteriors = Callable[[Tensor, float], object]

_BEFORE_A_CHARACTER = regex.compile(f"(?<=[{CHINESE_OR_JAPANESE}ー。、，！？])(?=[{CHINESE_OR_JAPANESE}])")


@dataclass(frozen=True)
class SpeechTraits:
    #: None for a model of stored features, whose frames have `bins` values
    sample_rate: int | None
    bins: int
    #: How long a piece of a long recording may be, by default
    piece_seconds: float
    #: The time from one encoder frame to the next
    seconds_a_step: float
    has_times: bool
    #: The classes of its CTC output, if it has one
    ctc_units: Units | None
    #: The seconds by which a stream's text follows its audio. None for a model that cannot stream.
    latency: float | None = None
    takes_language: bool = False
    #: The language that it has been trained to translate into, and so always does
    target_lang: str | None = None


@dataclass(frozen=True)
class SpeechHypothesis:
    """What a decoder has recognized in one piece of a recording."""

    text: str
    #: Their times count from the start of the piece. None where the model gives no times.
    words: list[Word] | None
    score: float
    #: CTC's (frames, classes) log-probabilities
    posteriors: Tensor | None = None
    #: What is wrong with the piece, as the rest of a sentence about it
    warning: str | None = None
    language: str | None = None


class SpeechStream(Protocol):
    """Recognizes one recording as it arrives."""

    #: The number of feature frames so far, and their text
    frames: int
    text: str

    def add_samples(self, samples: Samples) -> None: ...

    def add_features(self, features: Features) -> None: ...

    def finish(self) -> Transcription: ...


class SpeechDecoder(abc.ABC):
    """A model together with the options of a search."""

    @abc.abstractmethod
    def decode(self, inputs: Sequence[NDArray[Any]], at_each_step: Callable[[], None]) -> list[SpeechHypothesis]:
        """Takes what `SpeechRecognizer.input_of` has given, none of it empty. The results keep that order."""

    def stream(self, rate: int | None, start: float = 0.0, keep: KeepPosteriors | None = None) -> SpeechStream:
        """Only a model with a `latency` streams. `rate` is None for stored features, and times begin at `start`."""
        raise NotImplementedError


class SpeechRecognizer(abc.ABC):
    """A speech model with its weights. The constructor of a subclass sets `traits`."""

    traits: SpeechTraits
    #: None where another program runs it
    model: nn.Module | None = None

    @abc.abstractmethod
    def move_to(self, device: torch.device) -> None: ...

    @abc.abstractmethod
    def input_of(self, samples: Samples) -> NDArray[Any]:
        """What the model takes for samples at its rate. It is empty if they are too few."""

    @abc.abstractmethod
    def decoder(self, options: RecognitionOptions) -> SpeechDecoder:
        """Refuses the options that this model cannot follow."""

    def check_target(self, options: RecognitionOptions) -> None:
        wanted, target = options.target_lang, self.traits.target_lang
        if wanted and plain_code(wanted) != plain_code(target or ""):
            does = f"translates only into {target}" if target else "does not translate"
            raise UserError(f"This speech model {does}. Train one with --target-lang {wanted}.")

    def choice_of(self, language: str) -> str | None:
        """Its code for a manifest's language, if it is one of several that it would otherwise choose among."""
        return None


def timed_words(
    words: Words, spans: Spans, probabilities: Sequence[float], seconds_a_step: float, start: float = 0.0
) -> list[Word]:
    """Times words by the `spans` and `probabilities` of their labels. Frame 0 begins at `start` seconds."""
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
    """Splits a Chinese or Japanese "word", which is a whole sentence, into characters that share its labels."""
    signs, labels = _BEFORE_A_CHARACTER.split(text), last + 1 - first
    if (count := min(len(signs), labels)) < 2:
        return [(text, first, last)]
    parts = ["".join(signs[part * len(signs) // count : (part + 1) * len(signs) // count]) for part in range(count)]
    starts = [first]
    for done, characters in enumerate(itertools.accumulate(map(len, parts)), 1):
        # Labels are shared out by length, and each part gets at least one.
        starts.append(min(max(first + characters * labels // len(text), starts[-1] + 1), last + 1 - (count - done)))
    return [(part, start, end - 1) for part, (start, end) in zip(parts, itertools.pairwise(starts), strict=True)]


def text_of(words: Words) -> str:
    return " ".join(text for text, *_ in words)


Result = TypeVar("Result")


def in_batches(inputs: Sequence[NDArray[Any]], size: int, run: Callable[..., list[Result]]) -> list[Result]:
    """Calls `run` on batches of inputs of like length, and returns its results in the order of `inputs`."""
    order, results = sorted(range(len(inputs)), key=lambda index: len(inputs[index])), dict[int, Result]()
    for rows in (order[start : start + size] for start in range(0, len(order), size)):
        results.update(zip(rows, run([inputs[row] for row in rows]), strict=True))
    return [results[index] for index in range(len(inputs))]
