"""`TextFamily`: what a family of text models provides."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from sockeye_like.config.options import plain_values
from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction
from sockeye_like.data.text.prepared import PreparedCorpus, TextInfo
from sockeye_like.families.family import LoadOptions, ModelFamily, ModelToTrain, Parent
from sockeye_like.families.text.collators import Collator, Padding
from sockeye_like.families.text.model import TextModel, TextShape
from sockeye_like.families.text.options import TextSettings
from sockeye_like.storage.model_dir import CONFIG_NAME, ModelDir
from sockeye_like.tokenizers.options import LanguageOptions
from sockeye_like.tokenizers.tokenizer import Frame, Tokenizers

_PAIRS_TO_LEARN_TERMS = 300


class TextTraits(NamedTuple):
    """What kind of text a model is for."""

    direction: Direction = (None, None)
    #: Whether it was trained on lines of several sentences
    has_paragraphs: bool = False
    #: False for a summarizer or the like, whose output need not have all of its input
    is_translation: bool = True
    #: Whether it has learned to use a term that is given beside its source word
    takes_terms: bool = False
    #: Characters that it has tokens for, but has not learned to read
    seldom_read: str = ""

    def with_languages(self, given: LanguageOptions) -> "TextTraits":
        """A language that is given replaces the model's."""
        source, target = given.directions[0]
        return self._replace(direction=(source or self.direction[0], target or self.direction[1]))


@dataclass(frozen=True)
class TrainingInfo:
    """What the ``config`` of a text model records of its training data."""

    languages: LanguageOptions
    #: The limits on each side's tokens. A language model's source has 0.
    max_lengths: tuple[int, int]
    #: Mean and standard deviation of target length over source length
    length_ratio: tuple[float, float]
    has_paragraphs: bool
    takes_terms: bool
    #: By which a resume selects the same pairs, if it has to prepare them again
    cleaning_rules: int

    @classmethod
    def of(cls, languages: LanguageOptions, data: TextInfo) -> "TrainingInfo":
        source_length, target_length = data.statistics.max_lengths
        ratio, takes_terms = data.statistics.length_ratio, data.statistics.with_terms >= _PAIRS_TO_LEARN_TERMS
        return cls(
            languages,
            (source_length, target_length),
            ratio,
            data.has_paragraphs,
            takes_terms,
            data.recipe["cleaning_rules"],
        )

    @classmethod
    def read(cls, source: ModelDir) -> "TrainingInfo":
        config = source.config
        with source.using_config():
            languages = settings_from(LanguageOptions, config["languages"], str(source.folder / CONFIG_NAME))
            source_length, target_length = map(int, config["max_seq_len"])
            ratio = float(config["length_ratio"]["mean"]), float(config["length_ratio"]["std"])
            return cls(
                languages,
                (source_length, target_length),
                ratio,
                bool(config["paragraphs"]),
                bool(config["terms"]),
                int(config["cleaning_rules"]),
            )

    def to_config(self) -> dict[str, Any]:
        return {
            "languages": plain_values(self.languages),
            "max_seq_len": list(self.max_lengths),
            "length_ratio": {"mean": self.length_ratio[0], "std": self.length_ratio[1]},
            "paragraphs": self.has_paragraphs,
            "terms": self.takes_terms,
            "cleaning_rules": self.cleaning_rules,
        }

    @property
    def traits(self) -> TextTraits:
        directions = self.languages.directions
        source, target = (side[0] if len(set(side)) == 1 else None for side in zip(*directions, strict=True))
        changes_language = any(all(direction) and direction[0] != direction[1] for direction in directions)
        is_translation = changes_language or self.length_ratio[0] > 0.5
        return TextTraits((source, target), self.has_paragraphs, is_translation, self.takes_terms)


@dataclass(frozen=True)
class TextConfig:
    """What a translator knows of a model."""

    shape: TextShape
    #: Mean and standard deviation of target length over source length in the training data
    length_ratio: tuple[float, float]
    traits: TextTraits = TextTraits()
    #: The side whose lines began with a tag in training
    language_tag: str | None = None


@dataclass(frozen=True, kw_only=True)
class TextModelToTrain(ModelToTrain):
    model: TextModel
    config: TextConfig
    #: It serves validation and decoding.
    collator: Collator
    #: Training may need another collator, as with several directions.
    training_collator: Collator | None = None
    embeddings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: Whether it also takes rows of several sentences, with the positions of each side
    can_pack: bool = False
    #: What may be added to a batch without changing its loss, if that is known
    padding: Padding | None = None


@dataclass(frozen=True)
class TextBuilder:
    """A run's model before its data is prepared."""

    build: Callable[[PreparedCorpus], TextModelToTrain]
    #: The tokenizers that the data must be encoded with. Without any, they are learned from it.
    tokenizers: Tokenizers | None = None
    #: Describes a pretrained parent, which a resume and every worker must have too
    identity: str | None = None


class TextFamily(ModelFamily):
    """The constructor of a subclass sets the attributes below."""

    config: TextConfig
    tokenizers: Tokenizers
    collator: Collator
    #: The ids around each sentence
    frame: Frame
    has_encoder: bool = True
    #: The number type that it runs in on a GPU, unless another is asked for. `load` may set it.
    saved_as: str = "float32"

    @classmethod
    def tokenizers_for_corpus(
        cls, parent: ModelDir, languages: LanguageOptions, task: str, extend: bool | None
    ) -> Tokenizers:
        """The tokenizers that ``prepare_data --finetune`` encodes with."""
        return cls(parent, LoadOptions()).tokenizers

    @classmethod
    @abc.abstractmethod
    def builder(cls, settings: TextSettings, parent: Parent | None) -> TextBuilder:
        """Runs before any data is read, and refuses all that can be wrong with the flags or the parent."""

    @abc.abstractmethod
    def load(self) -> nn.Module:
        """A `TextModel` with its weights, on the CPU, in evaluation mode."""

    @functools.cached_property
    def model(self) -> nn.Module:
        self.modify(model := self.load())
        return model

    def convert(self, folder: Path, dtype: str) -> None:
        """Writes the weights for ``--engine ctranslate2``."""
        raise UserError(f"CTranslate2 does not have the architecture of {self.source.name}. Use the torch engine.")

    @property
    def ctranslate2_positions(self) -> int:
        """A line has fewer tokens than this in CTranslate2."""
        return max(self.config.shape.capacity or self.config.shape.max_lengths) + 1
