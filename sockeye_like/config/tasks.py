"""Which settings belong to which task."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.data import CorpusOptions
from sockeye_like.config.factors import FactorCorpusOptions, FactorTrainingOptions
from sockeye_like.config.model import ModelOptions
from sockeye_like.config.options import Options, flag, option, options_of
from sockeye_like.config.speech import RecognizerOptions, RecordingOptions, SpeechTrainingOptions

SUBWORD_SETTINGS = ("subword", "subword_vocab_size", "subword_model")

_DATA = {"translation": ("source", "target"), "lm": ("target",), "speech": ("manifest",)}
_FOR_TRANSLATION = [
    *("source", "source_vocab", "shared_vocab", "validation_source", "language_tag"),
    *(name for group in (FactorCorpusOptions, FactorTrainingOptions) for name in options_of(group)),
]
_FOR_TEXT = [
    *(name for name in options_of(CorpusOptions) if name not in (*SUBWORD_SETTINGS, *_FOR_TRANSLATION, "encoding")),
    *("validation_target", "weight_tying_type", "r_drop", "batch_sentences_multiple_of"),
    *("corpus_weights", "subword_sampling", "tensorboard_embeddings"),
]
_FOR_SPEECH = [
    name
    for group in (RecordingOptions, RecognizerOptions, SpeechTrainingOptions)
    for name in options_of(group)
    if name not in options_of(ModelOptions)
]
_ONLY_FOR = {
    ("translation",): _FOR_TRANSLATION,
    ("translation", "lm"): _FOR_TEXT,
    ("translation", "speech"): ["encoder", "rnn_one_way"],
    ("speech",): _FOR_SPEECH,
}


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    """Task."""

    task: str = option("translation", kinds.choice("translation", "lm", "speech"), "What the model does.")

    def own_faults(self) -> Iterator[str]:
        for tasks, names in _ONLY_FOR.items():
            if self.task not in tasks and (flags := self.changed(*(name for name in names if hasattr(self, name)))):
                yield f"{', '.join(flags)}: only for --task {' or '.join(tasks)}, but the task is {self.task}."


@dataclass(frozen=True, kw_only=True)
class DataOptions(TaskOptions, CorpusOptions, RecordingOptions):
    """The training data of any task."""

    def own_faults(self) -> Iterator[str]:
        if self.changed("units") and (self.subword or self.subword_model):
            yield "--units and the subword flags exclude each other."

    def shares_vocabulary(self) -> bool:
        return self.shared_vocab or self.task == "lm"

    @property
    def names_data(self) -> bool:
        return all(getattr(self, name) for name in _DATA[self.task])

    @property
    def data_flags(self) -> str:
        return " and ".join(map(flag, _DATA[self.task]))

    @property
    def validation_names(self) -> list[str]:
        return [f"validation_{name}" for name in _DATA[self.task]]
