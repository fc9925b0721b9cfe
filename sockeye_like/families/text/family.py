"""What a family of text models provides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import nn

from sockeye_like.core.languages import Direction
from sockeye_like.core.protocols import Start
from sockeye_like.families.text.collators import Collator
from sockeye_like.families.text.model import TextModel, TextShape
from sockeye_like.tokenizers.options import LanguageOptions
from sockeye_like.tokenizers.tokenizer import Frame, Tokenizers

if TYPE_CHECKING:
    pass


class TextTraits(NamedTuple):
    """What kind of text a model is for."""

    direction: Direction = (None, None)
    #: Whether it was trained on lines of several sentences
    has_paragraphs: bool = False
    #: False for such as a summarizer, whose output need not have all of its input
    is_translation: bool = True

    @classmethod
    def of_trained(cls, directions: Sequence[Direction], has_paragraphs: bool, length_ratio: float) -> "TextTraits":
        source, target = (side[0] if len(set(side)) == 1 else None for side in zip(*directions, strict=True))
        changes_language = any(all(one) and one[0] != one[1] for one in directions)
        return cls((source, target), has_paragraphs, changes_language or length_ratio > 0.5)

    def with_languages(self, given: LanguageOptions) -> "TextTraits":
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
    def traits(self) -> TextTraits: ...


class Exportable(Protocol):
    """A model with its weights, for other programs. Each `folder` exists."""

    def write_ctranslate2(self, folder: Path, dtype: str, for_export: bool) -> None:
        """An export also has the tokenizer's files."""

    def write_transformers(self, folder: Path, dtype: str) -> None: ...

    def usage(self) -> list[str]:
        """What a user of an export must know."""


class LoadedModel(Exportable, Protocol):
    """A text model of any origin, read from its files."""

    @property
    def model(self) -> nn.Module:
        """A `ServedTextModel` on the CPU, in evaluation mode."""

    @property
    def config(self) -> TextConfig: ...

    @property
    def tokenizers(self) -> Tokenizers: ...

    @property
    def collator(self) -> Collator: ...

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


@dataclass(frozen=True)
class ModelToTrain:
    """One of ours or a pretrained one. The fields that `Job` has too mean what they do there."""

    model: TextModel
    config: TextConfig
    files: Mapping[str, bytes]
    start: Start
    #: For validation and decoding
    collator: Collator
    training_collator: Collator
    output_layers: Sequence[nn.Module]
    embeddings: Mapping[str, Sequence[str]]
    summary: Sequence[str]
    warnings: Sequence[str]
    untraceable: str | None = None
    may_skip_parameters: bool = False
    overflows_float16: bool = False
