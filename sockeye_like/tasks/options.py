"""The settings of train and prepare_data that tell the tasks apart."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from sockeye_like.config import kinds
from sockeye_like.config.command import CommandSettings
from sockeye_like.config.options import (
    Requirement,
    flag,
    flat_values,
    group,
    having,
    not_using,
    option,
    options_of,
    same_as,
    strictly,
)
from sockeye_like.core.metric_names import LENGTH_METRIC, TEXT_METRICS, directions
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.data.options import BucketOptions
from sockeye_like.data.text.options import CorpusOptions, FactorOptions, ValidationOptions
from sockeye_like.families.options import NEEDS_PARENT, SUPERSEDED, StartOptions, TaskSettings
from sockeye_like.families.text.options import (
    VOCABULARY_REQUIREMENTS,
    FactorModelOptions,
    LengthTaskOptions,
    PrependingOptions,
    SelectionOptions,
    TextSettings,
    text_data_errors,
)
from sockeye_like.tokenizers.options import SIDES, LanguageOptions

#: The settings that a language model refuses, since it has no source side
_OF_A_SOURCE = (
    *("source", "source_vocab", "shared_vocab", "language_tag", "encoder", "rnn_one_way"),
    *("validation_source", "validation_source_factors", "validation_target_factors"),
    *("source_lang", "prompt", "system_prompt", "chat_template", "preference_loss", "preference_beta"),
    *("text_augmentation", "term_augmentation", "end_of_prepending_tag"),
    *options_of(FactorOptions),
    *options_of(FactorModelOptions),
    *options_of(SelectionOptions),
    *options_of(LengthTaskOptions),
    *options_of(PrependingOptions),
)


def _factors_on(side: int) -> Requirement:
    def may_have_factors(settings: "TranslationSettings") -> bool:
        # Prepared data may bring its validation text too, and then no flag shows its factors.
        is_unknown = settings.prepared.prepared_data and not settings.validation.validation_target
        return bool(settings.corpus.factors.files[side] or settings.validation.factors[side] or is_unknown)

    return having(f"{SIDES[side]} factors", may_have_factors)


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

    def extra_errors(self) -> Iterator[str]:
        return self.data_errors()

    def extra_notes(self) -> Iterator[str]:
        yield from super().extra_notes()
        if flags := self.changed("num_samples_per_shard", "min_num_shards"):
            yield f"{', '.join(flags)}: not needed, since each side of the corpus is one memory-mapped file."


@dataclass(frozen=True, kw_only=True)
class TranslationSettings(TextSettings):
    data_names: ClassVar[tuple[str, ...]] = ("source", "target")

    requirements = {
        tuple(name for name in options_of(FactorModelOptions) if name.startswith("source")): _factors_on(0),
        tuple(name for name in options_of(FactorModelOptions) if name.startswith("target")): _factors_on(1),
        ("source_factors", "target_factors"): strictly(
            not_using("prepared_data"), "{flags}: --prepared-data brings its own factors.", gives_way=False
        ),
    }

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

    def extra_errors(self) -> Iterator[str]:
        yield from super().extra_errors()
        model = self.model
        if model.encoder == "conformer":
            yield "--encoder conformer is only for --task speech."
        # The sizes of a trained model include its concatenated factors.
        if model.ties_embeddings and len(set(model.transformer_model_size)) > 1 and not self.start.finetune:
            yield (
                f"--weight-tying-type {model.weight_tying_type} needs the same --transformer-model-size on both sides. "
                "Use trg_softmax or none."
            )


@dataclass(frozen=True, kw_only=True)
class TextPrepareSettings(PrepareSettings):
    data_names: ClassVar[tuple[str, ...]] = ("source", "target")

    finetune: str | None = same_as(StartOptions, "finetune", help="Use the tokenizer of this model, as train will.")
    extend_vocab: bool | None = same_as(StartOptions, "extend_vocab")
    corpus: CorpusOptions = group(CorpusOptions)
    validation: ValidationOptions = group(ValidationOptions)
    languages: LanguageOptions = group(LanguageOptions)

    requirements = VOCABULARY_REQUIREMENTS | {
        ("prompt", "system_prompt", "chat_template"): NEEDS_PARENT,
        SUPERSEDED: not_using("finetune"),
        "seed": having("--subword, augmentation or --extend-vocab", lambda settings: settings.is_random),
    }

    def data_errors(self) -> Iterator[str]:
        return text_data_errors(self.corpus, self.validation, self.data_names, prepared=False, needs_validation=False)

    @property
    def corpus_in_use(self) -> CorpusOptions:
        return self.corpus

    @property
    def is_random(self) -> bool:
        corpus = self.corpus
        return bool(
            corpus.subwords.may_learn or corpus.text_augmentation or corpus.term_augmentation or self.extend_vocab
        )

    def extra_errors(self) -> Iterator[str]:
        yield from super().extra_errors()
        yield from self.corpus_in_use.vocabulary_errors()


@dataclass(frozen=True, kw_only=True)
class LmSettings(TextSettings):
    data_names = ("target",)
    excluded = _OF_A_SOURCE

    requirements = {
        ("decode_and_evaluate", "metric_tokenizer", "stop_training_on_decoder_failure"): not_using("task", "lm")
    }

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
    extend_vocab: bool | None = same_as(StartOptions, "extend_vocab")
    recordings: RecordingOptions = group(RecordingOptions)

    requirements = {
        "seed": not_using("task", "speech"),
        (*SUPERSEDED, "sample_rate", "num_mel_bins"): not_using("finetune"),
    }
