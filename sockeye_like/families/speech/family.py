"""`SpeechFamily`: what a family of speech models provides."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from sockeye_like.audio.sound import Samples
from sockeye_like.core.languages import plain_code
from sockeye_like.core.protocols import Task
from sockeye_like.data.audio.languages import Group, as_in_training
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.audio.preparing import Recipe
from sockeye_like.families.family import ModelFamily, ModelToTrain, Parent
from sockeye_like.families.speech.batches import UsableRecordings
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.speech.recognizer import SpeechRecognizer
from sockeye_like.storage.checksums import digests_of
from sockeye_like.tokenizers.units import Labeling, Units

ONLY_ATTENTION_TRANSLATES = (
    "This model writes words in the order of their sound, so it cannot learn to translate. --target-lang needs "
    "Whisper, or --objective attention."
)


class SpeechData(NamedTuple):
    training: SpeechCorpus
    validation: SpeechCorpus
    #: Background noise to mix into the training data
    noises: Sequence[Samples]

    def speaking(self, codes: Sequence[str], code_of: Callable[[str], str]) -> "SpeechData":
        """Gives each group of the training data its language, and those of the validation data theirs."""
        training = [group._replace(language=code) for group, code in zip(self.training.groups, codes, strict=True)]
        named = [Group(corpus, language and code_of(language)) for corpus, language in self.validation.info.groups]
        validation = replace(self.validation, groups=as_in_training(named, training))
        return self._replace(training=replace(self.training, groups=training), validation=validation)

    def target_lang(self, code_of: Callable[[str], str]) -> str | None:
        """The language to translate into, unless all speech is in it."""
        target = self.training.info.target_lang
        return code_of(target) if target and self.training.languages != [code_of(target)] else None


@dataclass(frozen=True, kw_only=True)
class SpeechModelToTrain(ModelToTrain):
    task: Task
    training: UsableRecordings
    validation: UsableRecordings
    #: For the checkpoint decoder
    recognizer: SpeechRecognizer
    beam_size: int = 1
    #: If they are given, the share of unknown labels is reported.
    units: Units | None = None
    #: CTC and a transducer also pay for every frame, so chance has no bound in terms of labels.
    chance_perplexity: float = math.inf
    #: The advice for data of which nothing can be used
    remedy: str = "Check that the transcripts are those of the recordings, and cut long ones into segments."


@dataclass(frozen=True)
class SpeechBuilder:
    """A run's model before its data is prepared."""

    build: Callable[[SpeechData], SpeechModelToTrain]
    #: The model that the data must be prepared for
    parent: "SpeechFamily | None" = None
    #: By flag, the other models that the run reads, which a resume and every worker must have too
    identity: Mapping[str, str] = field(default_factory=dict)

    def code_of(self, language: str) -> str:
        return self.parent.code_of(language) if self.parent else plain_code(language)


class SpeechFamily(ModelFamily):
    """The constructor of a subclass sets `sample_rate` and `units`."""

    #: Whether its corpus is prepared as samples. Otherwise it is prepared as filterbanks.
    takes_samples: ClassVar[bool] = True
    #: None for a model of stored features
    sample_rate: int | None
    units: Labeling

    @property
    def target_lang(self) -> str | None:
        """The language that it has been trained to translate into."""
        return None if self.source.is_published else self.source.config["target_lang"]

    def code_of(self, language: str) -> str:
        """Its name for a language that a corpus spells in any way."""
        return plain_code(language)

    def recipe(self, manifest: Manifest, options: RecordingOptions, extend: bool) -> Recipe:
        """How to prepare a corpus for fine-tuning it. With `extend`, its units may grow."""
        return Recipe.for_samples(manifest, options, self.units, self.sample_rate or 0)

    def units_of(self, corpus: SpeechCorpus, extend: bool) -> Labeling | None:
        """The units of a corpus, or None if it was not prepared for this model."""
        digests = digests_of(self.units.files())
        return self.units if self.has_input_of(corpus) and corpus.info.unit_files == digests else None

    def has_input_of(self, corpus: SpeechCorpus) -> bool:
        info = corpus.info
        wanted = self.takes_samples, self.sample_rate, self.units.kind
        return (info.has_samples, info.sample_rate, info.unit_kind) == wanted

    @classmethod
    @abc.abstractmethod
    def builder(cls, settings: SpeechSettings, parent: Parent | None) -> SpeechBuilder:
        """Refuses all that can be wrong with the flags or the parent, before any data is read."""

    @abc.abstractmethod
    def load(self) -> SpeechRecognizer:
        """Returns the model with its weights, on the CPU and in evaluation mode."""
