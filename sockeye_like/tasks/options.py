"""The settings of train and prepare_data that tell the tasks apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from sockeye_like.config import kinds
from sockeye_like.config.command import CommandSettings
from sockeye_like.config.options import flag, flat_values, group, option, options_of, same_as
from sockeye_like.core.metric_names import LENGTH_METRIC, TEXT_METRICS, directions
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.data.options import BucketOptions
from sockeye_like.data.text.options import CorpusOptions, FactorOptions, ValidationOptions
from sockeye_like.families.options import SUPERSEDED, StartOptions, TaskSettings
from sockeye_like.families.text.options import (
    FactorModelOptions,
    LengthTaskOptions,
    PrependingOptions,
    SelectionOptions,
    TextSettings,
    _text_errors,
)
from sockeye_like.tokenizers.options import SIDES, LanguageOptions

if TYPE_CHECKING:
    pass


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(CommandSettings):
    """The flags of prepare_data for one task."""

    description = "Encode a corpus once, for train --prepared-data."
    data_names: ClassVar[tuple[str, ...]] = ()

    task: str = same_as(TaskSettings, "task")
    output: str = option("", kinds.FOLDER, "The folder to write.", "-o", required=True)
    max_processes: int = option(
        1, kinds.integer(1), "Processes that tokenize text, or threads that compute features. The result is the same."
    )
    seed: int = option(13, kinds.integer(0), "Seed of --subword's sample of a large corpus, and of augmentation.")
    num_samples_per_shard: int = option(10_000_000, kinds.integer(1), "Not needed: the corpus is memory-mapped.")
    min_num_shards: int = option(1, kinds.integer(1), "Not needed: the corpus is memory-mapped.")
    buckets: BucketOptions = group(BucketOptions)

    def data_errors(self) -> Iterator[str]:
        if not all(flat_values(self)[name] for name in self.data_names):
            yield f"Give the data with {' and '.join(map(flag, self.data_names))}."

    def own_errors(self) -> Iterator[str]:
        return self.data_errors()

    def own_notes(self) -> Iterator[str]:
        yield from super().own_notes()
        if flags := self.changed("num_samples_per_shard", "min_num_shards"):
            yield f"{', '.join(flags)}: not needed, since each side of the corpus is one memory-mapped file."


@dataclass(frozen=True, kw_only=True)
class TranslationSettings(TextSettings):
    data_names: ClassVar[tuple[str, ...]] = ("source", "target")

    @property
    def metrics(self) -> Mapping[str, bool]:
        return directions(
            "perplexity", "accuracy", *TEXT_METRICS, *([LENGTH_METRIC] if self.length.length_task else [])
        )

    @property
    def model_width(self) -> int:
        return self.model.transformer_model_size[0]

    @property
    def least_parameters(self) -> int:
        return sum(self.model.least_parameters(side, length) for side, length in enumerate(self.corpus.max_seq_len))

    def own_errors(self) -> Iterator[str]:
        yield from super().own_errors()
        model = self.model
        if self.prepared.prepared_data and (flags := self.changed("source_factors", "target_factors")):
            yield f"{' and '.join(flags)}: --prepared-data brings its own factors."
        if model.encoder == "conformer":
            yield "--encoder conformer is only for --task speech."
        # The sizes of a trained model include its concatenated factors.
        if model.ties_embeddings and len(set(model.transformer_model_size)) > 1 and not self.start.finetune:
            yield (
                f"--weight-tying-type {model.weight_tying_type} needs the same --transformer-model-size on both sides. "
                "Use trg_softmax or none."
            )

    def own_notes(self) -> Iterator[str]:
        yield from super().own_notes()
        for side, files, own in zip(SIDES, self.validation.factors, self.corpus.factors.files, strict=True):
            if not (files or own or (self.prepared.prepared_data and not self.validation.validation_target)):
                names = [name for name in vars(self.factors) if name.startswith(side)]
                yield from self.without_effect(f"without {side} factors", *names)


@dataclass(frozen=True, kw_only=True)
class TextPrepareSettings(PrepareSettings):
    data_names: ClassVar[tuple[str, ...]] = ("source", "target")

    finetune: str | None = same_as(StartOptions, "finetune", help="Use the tokenizer of this model, as train will.")
    extend_vocab: bool = same_as(StartOptions, "extend_vocab")
    corpus: CorpusOptions = group(CorpusOptions)
    validation: ValidationOptions = group(ValidationOptions)
    languages: LanguageOptions = group(LanguageOptions)

    def data_errors(self) -> Iterator[str]:
        return _text_errors(self.corpus, self.validation, self.data_names, prepared=False, needs_validation=False)

    @property
    def corpus_in_use(self) -> CorpusOptions:
        return self.corpus

    def own_errors(self) -> Iterator[str]:
        yield from super().own_errors()
        if not self.finetune and (flags := self.changed("extend_vocab", "prompt", "chat_template")):
            yield f"--finetune is needed for {' and '.join(flags)}."
        yield from self.corpus_in_use.vocabulary_errors()

    def own_notes(self) -> Iterator[str]:
        yield from super().own_notes()
        yield from self.corpus_in_use.vocabulary_notes()
        if not (self.corpus.subwords.subword or self.corpus.text_augmentation or self.extend_vocab):
            yield from self.without_effect("without --subword", "seed")
        if self.finetune:
            names = [name for name in SUPERSEDED if name in options_of(type(self))]
            yield from self.without_effect("beside what --finetune brings", *names)


_OF_A_SOURCE = (
    *("source", "source_vocab", "shared_vocab", "language_tag", "encoder", "rnn_one_way"),
    *("validation_source", "validation_source_factors", "validation_target_factors"),
    *("source_lang", "prompt", "chat_template", "text_augmentation", "end_of_prepending_tag"),
    *options_of(FactorOptions),
    *options_of(FactorModelOptions),
    *options_of(SelectionOptions),
    *options_of(LengthTaskOptions),
    *options_of(PrependingOptions),
)


@dataclass(frozen=True, kw_only=True)
class LmSettings(TextSettings):
    data_names = ("target",)
    excluded = _OF_A_SOURCE

    @property
    def shares_vocabulary(self) -> bool:
        return True

    @property
    def metrics(self) -> Mapping[str, bool]:
        return directions("perplexity", "accuracy")

    @property
    def model_width(self) -> int:
        return self.model.transformer_model_size[1]

    @property
    def least_parameters(self) -> int:
        return self.model.least_parameters(1, self.corpus.max_seq_len[1])

    def own_notes(self) -> Iterator[str]:
        yield from super().own_notes()
        yield from self.without_effect(
            "on a language model", "decode_and_evaluate", "metric_tokenizer", "stop_training_on_decoder_failure"
        )


@dataclass(frozen=True, kw_only=True)
class LmPrepareSettings(TextPrepareSettings):
    data_names = ("target",)
    excluded = _OF_A_SOURCE

    @property
    def corpus_in_use(self) -> CorpusOptions:
        return dataclasses.replace(self.corpus, shared_vocab=True)


@dataclass(frozen=True, kw_only=True)
class SpeechPrepareSettings(PrepareSettings):
    data_names = ("manifest",)

    finetune: str | None = same_as(StartOptions, "finetune", help="Use the tokenizer of this model, as train will.")
    extend_vocab: bool = same_as(StartOptions, "extend_vocab")
    recordings: RecordingOptions = group(RecordingOptions)

    def own_errors(self) -> Iterator[str]:
        yield from super().own_errors()
        if self.extend_vocab and not self.finetune:
            yield "--finetune is needed for --extend-vocab."

    def own_notes(self) -> Iterator[str]:
        yield from super().own_notes()
        yield from self.without_effect("on speech", "seed")
        if self.finetune:
            names = [name for name in SUPERSEDED if name in options_of(type(self))]
            yield from self.without_effect("beside what --finetune brings", *names, "sample_rate", "num_mel_bins")
