"""What a translator needs of a model, and of whatever computes it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import nn

from sockeye_like.config.pretrained import Direction, LanguageOptions
from sockeye_like.data.corpus import Frame
from sockeye_like.data.text.lexicon import Lexicon
from sockeye_like.data.text.tokenizers import Tokenizers
from sockeye_like.models.protocol import TextShape
from sockeye_like.search.beam import Goal, Search
from sockeye_like.tasks.spec import Exportable
from sockeye_like.tasks.translation.batches import Framing

#: The ids of a line's words, then those of each of its factors, without start or end symbols
Line = Sequence[Sequence[int]]


class Traits(NamedTuple):
    """What kind of text a model is for."""

    direction: Direction = (None, None)
    #: Whether it was trained on lines of several sentences
    has_paragraphs: bool = False
    #: False for such as a summarizer, whose output need not have all of its input
    is_translation: bool = True

    @classmethod
    def of_trained(cls, directions: Sequence[Direction], has_paragraphs: bool, length_ratio: float) -> "Traits":
        source, target = (side[0] if len(set(side)) == 1 else None for side in zip(*directions, strict=True))
        changes_language = any(all(one) and one[0] != one[1] for one in directions)
        return cls((source, target), has_paragraphs, changes_language or length_ratio > 0.5)

    def with_languages(self, given: LanguageOptions) -> "Traits":
        """A language that is given replaces the model's own."""
        source, target = given.directions[0]
        return self._replace(direction=(source or self.direction[0], target or self.direction[1]))


class TextConfig(Protocol):
    """What a translator knows of a model."""

    @property
    def shape(self) -> TextShape: ...

    @property
    def length_ratio(self) -> tuple[float, float]:
        """Mean and standard deviation of target length over source length in the training data."""

    @property
    def language_tag(self) -> str | None:
        """The side whose lines began with a tag in training."""

    @property
    def traits(self) -> Traits: ...


class LoadedModel(Exportable, Protocol):
    """A text model of any origin, read from its files."""

    @property
    def model(self) -> nn.Module:
        """A `TextModel` on the CPU, in evaluation mode."""

    @property
    def config(self) -> TextConfig: ...

    @property
    def tokenizers(self) -> Tokenizers: ...

    @property
    def framing(self) -> Framing: ...

    @property
    def frame(self) -> Frame: ...

    @property
    def has_encoder(self) -> bool: ...

    @property
    def saved_as(self) -> str:
        """The number type that it runs in on a GPU, unless another is asked for."""

    @property
    def ctranslate2_positions(self) -> int:
        """A line has fewer tokens than this there."""


class Found(NamedTuple):
    line: Line
    #: Of the words with their end symbol, then of each factor
    log_probabilities: Sequence[float]


class Engine(Protocol):
    """Each call is one batch. Several threads may call at once."""

    #: Whether a search takes goals with constraints. In one call, all have them or none.
    can_constrain: bool
    #: Whether a search can use the model's vocabulary selection
    can_select: bool
    #: By name. In one call, all goals name the same.
    lexicons: Mapping[str, Lexicon]

    def searches_at_once(self, batches: int, hypotheses: int) -> int:
        """How many of so many batches are best searched side by side. `hypotheses` are those of one."""

    def search(
        self, sources: Sequence[Line], goals: Sequence[Goal], search: Search, at_each_step: Callable[[], None]
    ) -> list[list[Found]]: ...

    def length_ratios(self, sources: Sequence[Line]) -> list[float]:
        """What the model's length predictor says. It refuses without one."""

    def log_probabilities(self, sources: Sequence[Line], targets: Sequence[Line]) -> list[list[float]]:
        """Of each target, as `Found` has them. Where the model has tags, a target begins with one."""

    def token_log_probabilities(self, sources: Sequence[Line], targets: Sequence[Line]) -> list[list[float]]:
        """Of each word of each target, and of its end symbol."""

    def peak_log_probabilities(
        self, sources: Sequence[Line], targets: Sequence[Line], tokens: Sequence[int]
    ) -> list[list[float]]:
        """For each target, the highest that each of `tokens` reaches at any of its positions. For constraints."""
