"""Settings that shape a prepared text corpus: its files, vocabularies and factors.

Factors are further annotations of each token, in files that match the text token for token.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from sockeye_like.config import kinds
from sockeye_like.config.command import encoding_option
from sockeye_like.config.options import (
    Change,
    Options,
    Requirement,
    Source,
    flag,
    group,
    having,
    not_having,
    option,
    strictly,
    using,
)
from sockeye_like.core.errors import UserError
from sockeye_like.tokenizers.options import NEEDS_SUBWORDS, SIDES, SubwordOptions

Value = TypeVar("Value")

_SWITCHES = kinds.several(kinds.SWITCH)
_NO_FACTORS = strictly(
    not_having("factors", lambda corpus: any(corpus.factors.files), "source_factors", "target_factors"),
    "Factors cannot be used with {flags}.",
)
_LEARNED_SUBWORDS = strictly(
    having("--subword", lambda corpus: corpus.subwords.may_learn, "subword", "subword_model"), NEEDS_SUBWORDS
)
_RAW_IF_PRESET = strictly(
    having(
        "raw text, if a preset sets it",
        lambda corpus: corpus.subwords.is_raw or corpus.origin("text_augmentation").source is not Source.PRESET,
        "subword",
    ),
    "{flags} is for raw text.",
)


def factor_files(help: str, *aliases: str, requires: Requirement | None = None) -> Any:
    return option((), kinds.several(kinds.INPUT_FILE), help, *aliases, change=Change.PER_WORKER, requires=requires)


def for_each_factor(values: Sequence[Value], name: str, count: int, default: Value) -> list[Value]:
    """One value of the setting `name` serves all factors."""
    given = list(values) or [default]
    if len(given) not in (1, count):
        raise UserError(
            f"{flag(name)} has {len(given)} values, but that side has {count} factors. Give one, or one each."
        )
    return given * count if len(given) == 1 else given


@dataclass(frozen=True, kw_only=True)
class FactorOptions(Options):
    """Factors: files and vocabularies."""

    source_factors: tuple[str, ...] = factor_files("A file for each factor of --source.", "-sf")
    target_factors: tuple[str, ...] = factor_files("A file for each factor of --target.", "-tf")
    source_factor_vocabs: tuple[str, ...] = factor_files(
        "Use these vocabularies, one for each source factor.", requires=using("source_factors")
    )
    target_factor_vocabs: tuple[str, ...] = factor_files(
        "Use these vocabularies, one for each target factor.", requires=using("target_factors")
    )
    source_factors_use_source_vocab: tuple[bool, ...] = option(
        (), _SWITCHES, "For each source factor, whether it uses the words' vocabulary.",
        requires=using("source_factors"),
    )  # fmt: skip
    target_factors_use_target_vocab: tuple[bool, ...] = option(
        (), _SWITCHES, "For each target factor, whether it uses the words' vocabulary.",
        requires=using("target_factors"),
    )  # fmt: skip

    @property
    def files(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return self.source_factors, self.target_factors

    @property
    def vocabulary_files(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return self.source_factor_vocabs, self.target_factor_vocabs

    def use_word_vocabulary(self, side: int) -> list[bool]:
        values = (self.source_factors_use_source_vocab, self.target_factors_use_target_vocab)[side]
        return for_each_factor(values, f"{SIDES[side]}_factors_use_{SIDES[side]}_vocab", len(self.files[side]), False)

    def extra_errors(self) -> Iterator[str]:
        for side, files, vocabularies in zip(SIDES, self.files, self.vocabulary_files, strict=True):
            if files and len(vocabularies) not in (0, len(files)):
                yield f"--{side}-factor-vocabs needs one file for each of the {len(files)} --{side}-factors."


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(Options):
    """Training text and vocabularies."""

    source: tuple[str, ...] = option(
        (), kinds.several(kinds.INPUT_FILE), "Source side of the training text, one sentence a line; a file a corpus.",
        "-s", change=Change.PER_WORKER,
    )  # fmt: skip
    target: tuple[str, ...] = option(
        (), kinds.several(kinds.INPUT_FILE), "Target side, line for line; or a language model's text.", "-t",
        change=Change.PER_WORKER,
    )  # fmt: skip
    corpus: tuple[str, ...] = option(
        (),
        kinds.several(kinds.INPUT_FILE),
        "Training text with both sides in one file: TSV, CSV, .xlsx, JSON Lines, Parquet, TMX, XLIFF, PO or TBX.",
        change=Change.PER_WORKER,
        requires=_NO_FACTORS,
    )
    columns: tuple[str, ...] = option(
        (), kinds.several(kinds.NAME), "Its source and target column, by name or by number from 1, where the languages "
        "do not settle it.", change=Change.PER_WORKER,
    )  # fmt: skip
    encoding: str = encoding_option()
    clean: bool = option(False, kinds.SWITCH, "Drop the pairs that the data report finds fault with, and list them.")
    validation_size: int = option(0, kinds.integer(0), "Hold out this many examples as the validation data.")
    text_augmentation: float = option(
        0.0,
        kinds.SHARE,
        "Add a variant for this share of the pairs: in other case, with typos, or with spans and numbers to copy.",
        requires=[_RAW_IF_PRESET, _NO_FACTORS],
    )
    term_augmentation: float = option(
        0.0,
        kinds.SHARE,
        "Raw text: add a variant with terms for this share of the pairs. A glossary's terms are then inflected.",
        requires=_NO_FACTORS,
    )
    preference_loss: str | None = option(
        None,
        kinds.choice_or_none("cpo"),
        "Also learn to prefer each target to the translation in the corpus's column rejected.",
    )
    byte_fallback: bool = option(
        False,
        kinds.SWITCH,
        "--subword spells unseen characters with 256 pieces for bytes. With --subword auto it is on by default.",
        requires=_LEARNED_SUBWORDS,
    )
    language_tag: str | None = option(
        None,
        kinds.choice_or_none("source", "target"),
        "Each line of this side begins with a language tag, which starts the decoder.",
        requires=_NO_FACTORS,
    )
    end_of_prepending_tag: str | None = option(
        None, kinds.NAME, "A source token that ends a prefix of context or instructions, which is not to be translated."
    )
    max_seq_len: tuple[int, int] = option(
        (95, 95), kinds.pair(kinds.integer(1)), "Drop pairs with more tokens than this, not counting the end symbol."
    )
    source_vocab: str | None = option(
        None, kinds.INPUT_FILE, "Use this source vocabulary (JSON, token to id).", change=Change.PER_WORKER
    )
    target_vocab: str | None = option(
        None, kinds.INPUT_FILE, "Use this target vocabulary (JSON, token to id).", change=Change.PER_WORKER
    )
    shared_vocab: bool = option(
        False, kinds.SWITCH, "One vocabulary for both sides. Tying source and target embeddings implies it."
    )
    num_words: tuple[int, int] = option(
        (0, 0), kinds.pair(kinds.integer(0)), "Keep only this many of the most frequent tokens; 0 keeps all."
    )
    word_min_count: tuple[int, int] = option(
        (1, 1), kinds.pair(kinds.integer(1)), "Leave tokens that are rarer than this out of the vocabulary."
    )
    pad_vocab_to_multiple_of: int = option(8, kinds.integer(1), "Pad a new vocabulary to a multiple of this size.")
    subwords: SubwordOptions = group(SubwordOptions)
    factors: FactorOptions = group(FactorOptions)

    requirements = {
        ("subword", "subword_model"): dataclasses.replace(
            _NO_FACTORS, is_present=lambda corpus: any(corpus.factors.files) and corpus.subwords.is_raw
        )
    }

    @property
    def is_for_whole_tokens(self) -> bool:
        """Whether a flag treats the words of the text as the model's tokens."""
        of_tokens = "source_vocab", "target_vocab", "num_words", "word_min_count", "end_of_prepending_tag"
        return any(self.factors.files) or bool(self.changed(*of_tokens))

    @property
    def has_given_vocabularies(self) -> bool:
        files = [self.source_vocab, self.target_vocab]
        return all(files) or (any(files) and self.shared_vocab)

    def extra_errors(self) -> Iterator[str]:
        if self.source and self.target and len(self.source) != len(self.target):
            yield "--source and --target need as many files, one for each corpus."
        if any(self.factors.files) and len(self.target) > 1:
            yield "Factors cannot be used with several corpora."

    def vocabulary_errors(self) -> Iterator[str]:
        """The task reports these errors, since it knows whether the vocabulary is shared."""
        for name, values in (("num_words", self.num_words), ("word_min_count", self.word_min_count)):
            if self.shared_vocab and len(set(values)) > 1:
                yield (
                    f"{flag(name)} differs between the sides, but the vocabulary is shared. "
                    "Give one value, or neither share it nor tie source and target embeddings."
                )


@dataclass(frozen=True, kw_only=True)
class ValidationOptions(Options):
    """Validation text."""

    validation_source: str | None = option(
        None, kinds.INPUT_FILE, "Source side of the validation text.", "-vs", change=Change.PER_WORKER
    )
    validation_target: str | None = option(
        None, kinds.INPUT_FILE, "Target side of the validation text.", "-vt", change=Change.PER_WORKER
    )
    validation_corpus: str | None = option(
        None, kinds.INPUT_FILE, "Both sides in one file, in any format of --corpus.", change=Change.PER_WORKER
    )
    validation_source_factors: tuple[str, ...] = factor_files("The factors of --validation-source.", "-vsf")
    validation_target_factors: tuple[str, ...] = factor_files("The factors of --validation-target.", "-vtf")

    @property
    def factors(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return self.validation_source_factors, self.validation_target_factors
