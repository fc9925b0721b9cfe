"""`SpeechFamily`: what a family of speech models provides."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from sockeye_like.audio.sound import Samples
from sockeye_like.core.protocols import Batch, Task
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.data.audio.prepared import Dropped, SpeechCorpus
from sockeye_like.data.audio.preparing import Recipe
from sockeye_like.data.corpus import Integers
from sockeye_like.data.plan import Lengths
from sockeye_like.data.prepared_folder import digest_of
from sockeye_like.families.family import ModelFamily, ModelToTrain, Parent
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.speech.recognizer import SpeechRecognizer
from sockeye_like.tokenizers.units import Labeling, Units


class UsableExamples(Protocol):
    """The recordings of a prepared corpus that a model can learn from."""

    @property
    def dropped(self) -> Dropped: ...

    @property
    def lengths(self) -> Lengths: ...

    def load(self, examples: Integers) -> Batch: ...


@dataclass(frozen=True, kw_only=True)
class SpeechModelToTrain(ModelToTrain):
    task: Task
    training: UsableExamples
    validation: UsableExamples
    #: Loads a training batch with augmentation, from a seed, unless the task augments its inputs itself
    load_augmented: Callable[[Integers, str], Batch] | None = None
    #: For the checkpoint decoder
    recognizer: SpeechRecognizer
    beam_size: int = 1
    #: With them, the labels that they lack are reported.
    units: Units | None = None
    #: CTC and a transducer also pay for every frame, so chance has no bound in terms of labels.
    chance_perplexity: float = math.inf
    #: For data of which nothing can be used
    remedy: str = "Check that the transcripts are those of the recordings, and cut long ones into segments."


@dataclass(frozen=True)
class SpeechBuilder:
    """A run's model before its data is prepared."""

    #: From the training data, the validation data and the background noises
    build: Callable[[SpeechCorpus, SpeechCorpus, Sequence[Samples]], SpeechModelToTrain]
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
        """None if the corpus was not prepared for this model."""
        digests = {name: digest_of(content) for name, content in self.units.files().items()}
        return self.units if self.has_input_of(corpus) and corpus.description.unit_files == digests else None

    def has_input_of(self, corpus: SpeechCorpus) -> bool:
        info = corpus.description
        return (info.has_samples, info.sample_rate, info.unit_kind) == (
            self.takes_samples,
            self.sample_rate,
            self.units.kind,
        )

    @classmethod
    @abc.abstractmethod
    def builder(cls, settings: SpeechSettings, parent: Parent | None) -> SpeechBuilder:
        """It is called before any data is read, and refuses all that can be wrong with the flags or the parent."""

    @abc.abstractmethod
    def load(self) -> SpeechRecognizer:
        """With its weights, on the CPU, in evaluation mode."""
