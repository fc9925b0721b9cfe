"""`SpeechFamily`: what a family of speech models provides."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from sockeye_like.audio.sound import Samples
from sockeye_like.core.protocols import Task
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.audio.preparing import Recipe
from sockeye_like.families.family import ModelFamily, ModelToTrain, Parent
from sockeye_like.families.speech.batches import UsableRecordings
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.speech.recognizer import SpeechRecognizer
from sockeye_like.storage.checksums import digest_of
from sockeye_like.tokenizers.units import Labeling, Units


class SpeechData(NamedTuple):
    training: SpeechCorpus
    validation: SpeechCorpus
    #: Background noise to mix into the training data
    noises: Sequence[Samples]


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


class SpeechFamily(ModelFamily):
    """The constructor of a subclass sets `sample_rate` and `units`."""

    #: Whether its corpus is prepared as samples. Otherwise it is prepared as filterbanks.
    takes_samples: ClassVar[bool] = True
    #: None for a model of stored features
    sample_rate: int | None
    units: Labeling

    def recipe(self, manifest: Manifest, options: RecordingOptions, extend: bool) -> Recipe:
        """How to prepare a corpus for fine-tuning it. With `extend`, its units may grow."""
        return Recipe.for_samples(manifest, options, self.units, self.sample_rate or 0)

    def units_of(self, corpus: SpeechCorpus, extend: bool) -> Labeling | None:
        """The units of a corpus, or None if it was not prepared for this model."""
        digests = {name: digest_of(content) for name, content in self.units.files().items()}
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
