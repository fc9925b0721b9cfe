"""Which settings belong to which task."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.data import CorpusOptions
from sockeye_like.config.model import ModelOptions
from sockeye_like.config.options import Options, option, options_of
from sockeye_like.config.speech import RecognizerOptions, RecordingOptions, SpeechTrainingOptions

SUBWORD_SETTINGS = ("subword", "subword_vocab_size", "subword_model")

_ONLY_FOR = {
    "translation": [
        *(name for name in options_of(CorpusOptions) if name not in SUBWORD_SETTINGS),
        *("validation_source", "validation_target", "weight_tying_type", "r_drop", "batch_sentences_multiple_of"),
    ],
    "speech": [
        name
        for group in (RecordingOptions, RecognizerOptions, SpeechTrainingOptions)
        for name in options_of(group)
        if name not in options_of(ModelOptions)
    ],
}


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    """Task."""

    task: str = option("translation", kinds.choice(*_ONLY_FOR), "What the model does.")

    def own_faults(self) -> Iterator[str]:
        for task, names in _ONLY_FOR.items():
            if task != self.task and (flags := self.changed(*(name for name in names if hasattr(self, name)))):
                yield f"{', '.join(flags)}: only for --task {task}, but the task is {self.task}."


@dataclass(frozen=True, kw_only=True)
class DataOptions(TaskOptions, CorpusOptions, RecordingOptions):
    """The training data of any task."""

    def own_faults(self) -> Iterator[str]:
        if self.changed("units") and (self.subword or self.subword_model):
            yield "--units and the subword flags exclude each other."

    @property
    def names_data(self) -> bool:
        return bool(self.manifest if self.task == "speech" else self.source and self.target)

    @property
    def data_flags(self) -> str:
        return "--manifest" if self.task == "speech" else "--source and --target"
