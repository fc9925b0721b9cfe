"""The settings for training a language model."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sockeye_like.config.model import LengthTaskOptions, SelectionOptions
from sockeye_like.config.options import options_of
from sockeye_like.config.text import CorpusOptions, FactorOptions
from sockeye_like.config.training import directions
from sockeye_like.tasks.translation.options import (
    FactorModelOptions,
    PrependingOptions,
    TextPrepareSettings,
    TextSettings,
)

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
