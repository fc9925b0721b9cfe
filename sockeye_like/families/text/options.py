"""The settings for training a text model."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from sockeye_like.config import kinds
from sockeye_like.config.options import (
    Change,
    Options,
    Requirements,
    flag,
    group,
    not_having,
    not_using,
    option,
    options_of,
    strictly,
    using,
)
from sockeye_like.data.text.options import CorpusOptions, ValidationOptions, for_each_factor
from sockeye_like.families.options import SUPERSEDED, SequenceSettings
from sockeye_like.losses.options import TeacherOptions
from sockeye_like.nn.options import ModelOptions
from sockeye_like.storage.model_dir import PRETRAINED
from sockeye_like.tokenizers.options import SIDES, LanguageOptions
from sockeye_like.training.options import batch_requirements

SELECTION_KINDS = kinds.choice_or_none("logit_max", "eos")
#: What train and prepare_data both require of the settings that shape a new vocabulary
VOCABULARY_REQUIREMENTS: Requirements = {
    ("num_words", "word_min_count", "pad_vocab_to_multiple_of"): not_having(
        "a given vocabulary", lambda settings: settings.corpus_in_use.has_given_vocabularies
    )
}
_FROM_THE_TEACHER = (*(name for name in SUPERSEDED if name in options_of(CorpusOptions)), "num_words", "word_min_count")
_NOT_WITH_PREFERENCES = (
    "r_drop",
    "teacher_model",
    "sampled_softmax",
    "subword_sampling",
    "length_task",
    "neural_vocab_selection",
)
_SWITCHES, _SIZES = kinds.several(kinds.SWITCH), kinds.several(kinds.integer(1))
_WAYS = kinds.several(kinds.choice("sum", "average", "concat"))
_COMBINE = "How each factor's embedding is combined with the word's."
_WIDTH = "The width of each factor's embedding; concat adds it to the model's."
_SHARE = "For each factor, whether it shares the words' embeddings."


@dataclass(frozen=True, kw_only=True)
class SelectionOptions(Options):
    """Neural vocabulary selection."""

    neural_vocab_selection: str | None = option(
        None,
        SELECTION_KINDS,
        "Also learn which tokens a translation may need, from all of the encoder's states or from its last.",
    )
    neural_vocab_selection_block_loss: bool = option(
        False, kinds.SWITCH, "Keep its gradient out of the encoder.", requires=using("neural_vocab_selection")
    )
    bow_task_weight: float = option(
        1.0, kinds.NOT_NEGATIVE, "The weight of its bag-of-words loss.", requires=using("neural_vocab_selection")
    )
    bow_task_pos_weight: float = option(
        10.0, kinds.POSITIVE, "How much more the tokens of a target weigh than all others. Higher keeps more tokens.",
        requires=using("neural_vocab_selection"),
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class SoftmaxOptions(Options):
    """Sampled softmax."""

    sampled_softmax: int = option(
        0,
        kinds.integer(0),
        "Train the output layer on a batch's own tokens and this many random others, which is faster on a CPU.",
        change=Change.ON_RESUME,
    )


@dataclass(frozen=True, kw_only=True)
class PreferenceOptions(Options):
    """Preferences."""

    preference_beta: float = option(
        0.1, kinds.POSITIVE, "The scale of the margin between the log-probabilities of a target and its rejected one."
    )


@dataclass(frozen=True, kw_only=True)
class LengthTaskOptions(Options):
    """Length prediction."""

    length_task: str | None = option(
        None,
        kinds.choice_or_none("ratio", "length"),
        "Also learn the target's length, for --brevity-penalty-type learned: by the squared error of its ratio to the "
        "source's, or by a Poisson loss on the length.",
    )
    length_task_weight: float = option(1.0, kinds.POSITIVE, "The weight of that loss.", requires=using("length_task"))
    length_task_layers: int = option(
        1, kinds.integer(1, 100), "Layers of the length predictor.", requires=using("length_task")
    )


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    """Sampling from the text."""

    corpus_weights: tuple[float, ...] = option(
        (), kinds.several(kinds.POSITIVE), "Each corpus's share of the examples of an epoch. By default its size."
    )
    subword_sampling: float = option(
        0.0,
        kinds.SHARE,
        "Subword regularization: a unigram model's sampling exponent, say 0.5, or the rate of BPE dropout, say 0.1.",
    )


@dataclass(frozen=True, kw_only=True)
class FactorModelOptions(Options):
    """Factors: embeddings and loss."""

    source_factors_combine: tuple[str, ...] = option(("sum",), _WAYS, _COMBINE, "-sfc")
    target_factors_combine: tuple[str, ...] = option(("sum",), _WAYS, _COMBINE, "-tfc")
    source_factors_num_embed: tuple[int, ...] = option((), _SIZES, _WIDTH)
    target_factors_num_embed: tuple[int, ...] = option((), _SIZES, _WIDTH)
    source_factors_share_embedding: tuple[bool, ...] = option((False,), _SWITCHES, _SHARE)
    target_factors_share_embedding: tuple[bool, ...] = option((False,), _SWITCHES, _SHARE)
    target_factors_weight: tuple[float, ...] = option(
        (1.0,), kinds.several(kinds.NOT_NEGATIVE), "The weight of each target factor's loss."
    )

    def each(self, side: int, setting: str, count: int, default: Any) -> list[Any]:
        """A value for each of the `count` factors of a side. `setting` is the end of a name, such as combine."""
        name = f"{SIDES[side]}_factors_{setting}"
        return for_each_factor(getattr(self, name), name, count, default)

    def extra_errors(self) -> Iterator[str]:
        for side, ways, widths in (
            ("source", self.source_factors_combine, self.source_factors_num_embed),
            ("target", self.target_factors_combine, self.target_factors_num_embed),
        ):
            if "concat" in ways and not widths:
                yield f"--{side}-factors-combine concat needs --{side}-factors-num-embed."


@dataclass(frozen=True, kw_only=True)
class PrependingOptions(Options):
    """Prepended text."""

    transformer_block_prepended_cross_attention: bool = option(
        False, kinds.SWITCH, "Hide the source up to its --end-of-prepending-tag from the decoder's attention."
    )


@dataclass(frozen=True, kw_only=True)
class TextTeacherOptions(TeacherOptions):
    """Knowledge distillation."""

    teacher_share: float = option(
        0.5, kinds.POSITIVE_SHARE, "Text: the teachers' share of each target distribution. The label has the rest.",
        requires=using("teacher_model"),
    )  # fmt: skip


def text_data_errors(
    corpus: CorpusOptions, validation: ValidationOptions, sides: Sequence[str], prepared: bool, needs_validation: bool
) -> Iterator[str]:
    """Check that the flags name training and validation text, each whole and in one way."""
    named, flags = [bool(getattr(corpus, side)) for side in sides], " and ".join(map(flag, sides))
    if prepared and (any(named) or corpus.corpus):
        yield f"Give either --prepared-data or {flags if any(named) else '--corpus'}, not both."
    if not prepared and not (all(named) or (corpus.corpus and not any(named))):
        yield f"Give the training data with {flags}, with --corpus, or to train with --prepared-data."
    missing = [f"--validation-{side}" for side in sides if not getattr(validation, f"validation_{side}")]
    ways = [len(missing) < len(sides), bool(validation.validation_corpus), bool(corpus.validation_size)]
    if sum(ways) > 1:
        yield f"Give only one of --validation-{sides[-1]}, --validation-corpus and --validation-size."
    elif ways[0]:
        yield from (f"{name} is required." for name in missing)
    elif needs_validation and not (any(ways) or prepared):
        yield f"Give the validation data with {' and '.join(missing)}, --validation-corpus or --validation-size."
    if any(validation.factors) and not ways[0]:
        yield f"Validation factors need --validation-{sides[-1]}."
    if corpus.columns and len(corpus.columns) != len(sides):
        yield f"--columns takes one name or number for {' and one for '.join(f'the {side}' for side in sides)}."
    if corpus.columns and not (corpus.corpus or validation.validation_corpus):
        yield "--columns needs --corpus or --validation-corpus."


@dataclass(frozen=True, kw_only=True)
class TextSettings(SequenceSettings):
    """The settings that translation and language models share."""

    #: The sides that the flags name
    data_names: ClassVar[tuple[str, ...]] = ()
    common = {
        "Text": "source target validation_source validation_target corpus validation_size clean "
        "source_lang target_lang",
        **SequenceSettings.common,
    }

    corpus: CorpusOptions = group(CorpusOptions)
    validation: ValidationOptions = group(ValidationOptions)
    sampling: SamplingOptions = group(SamplingOptions)
    factors: FactorModelOptions = group(FactorModelOptions)
    model: ModelOptions = group(ModelOptions)
    softmax: SoftmaxOptions = group(SoftmaxOptions)
    preference: PreferenceOptions = group(PreferenceOptions)
    selection: SelectionOptions = group(SelectionOptions)
    length: LengthTaskOptions = group(LengthTaskOptions)
    prepending: PrependingOptions = group(PrependingOptions)
    teacher: TextTeacherOptions = group(TextTeacherOptions)
    languages: LanguageOptions = group(LanguageOptions)

    requirements = {
        **VOCABULARY_REQUIREMENTS,
        **batch_requirements("batch_size"),
        "sampled_softmax": strictly(not_using("teacher_model")),
        "preference_beta": using("preference_loss"),
        ("label_smoothing", "label_smoothing_impl"): not_using("preference_loss"),
        _NOT_WITH_PREFERENCES: strictly(not_using("preference_loss")),
        _FROM_THE_TEACHER: not_having(
            "the vocabulary of --teacher-model", lambda settings: settings.takes_vocabulary_of_teacher
        ),
    }

    @classmethod
    def of_parent(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], Collection[str]]:
        # The languages of several corpora say nothing about a new one.
        languages = {
            name: value
            for name, value in config["languages"].items()
            if not (isinstance(value, list) and len(value) != 1)
        }
        if PRETRAINED in config:
            return cls.data_settings_of(config) | languages, ()
        values, binding = super().of_parent(config)
        values["language_tag"] = config["language_tag"]
        if kind := config["vocabulary_selection"]:
            values["neural_vocab_selection"] = kind
        if length := config["length_task"]:
            values |= {"length_task": length["kind"], "length_task_layers": length["layers"]}
        if prepending := config["prepending"]:
            values["end_of_prepending_tag"] = prepending["tag"]
            values["transformer_block_prepended_cross_attention"] = prepending["is_hidden"]
        return values | languages, binding

    @classmethod
    def data_settings_of(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        lengths = [length or config["max_seq_len"][1] for length in config["max_seq_len"]]
        return {"max_seq_len": lengths}

    @property
    def shares_vocabulary(self) -> bool:
        return self.corpus.shared_vocab or self.model.ties_embeddings

    @property
    def takes_vocabulary_of_teacher(self) -> bool:
        return bool(self.teacher.teacher_model) and not (self.start.finetune or self.prepared.prepared_data)

    @property
    def corpus_in_use(self) -> CorpusOptions:
        return dataclasses.replace(self.corpus, shared_vocab=self.shares_vocabulary)

    def data_errors(self) -> Iterator[str]:
        prepared = bool(self.prepared.prepared_data)
        return text_data_errors(self.corpus, self.validation, self.data_names, prepared, needs_validation=True)

    def extra_errors(self) -> Iterator[str]:
        yield from super().extra_errors()
        yield from self.corpus_in_use.vocabulary_errors()
        yield from self.model.embedding_errors("concat" in self.factors.target_factors_combine)
