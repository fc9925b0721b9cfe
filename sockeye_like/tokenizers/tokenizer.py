"""The tokenizer of each side, which turns text into ids and knows its special ones, and their files."""

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from sockeye_like.core.errors import UserError
from sockeye_like.tokenizers.hf_splitter import HfSplitter
from sockeye_like.tokenizers.splitters import SUBWORD_MODEL_NAME, Pretokenized, Splitter, Subwords
from sockeye_like.tokenizers.vocabulary import RESERVED, SpecialIds, Vocabulary, read_tokens, vocabulary_name

#: The column with the worse translation of each source. In a row it follows the fields of the prompt.
REJECTED = "rejected"
_PUNCTUATION = ".,!?:;。，！？।؟"
_RAW_SHARE = 0.05
_SIDE_NAMES = ("src", "trg")


@dataclass(frozen=True)
class Tokenizer:
    """The splitter and the vocabularies of one side."""

    splitter: Splitter
    vocabulary: Vocabulary
    factor_vocabularies: Sequence[Vocabulary] = ()

    def __post_init__(self) -> None:
        if any(factor.special != self.special for factor in self.factor_vocabularies):
            raise UserError(f"A factor's vocabulary must give {' '.join(RESERVED)} the ids that the words' gives them.")

    @property
    def special(self) -> SpecialIds:
        return self.vocabulary.special

    @property
    def vocabularies(self) -> list[Vocabulary]:
        """The vocabulary of the words, then those of the factors."""
        return [self.vocabulary, *self.factor_vocabularies]

    def encode(self, text: str, factors: Sequence[str] = ()) -> list[list[int]]:
        """The ids of the words, then those of each factor. A factor without a line has none."""
        lines = itertools.zip_longest(self.vocabularies, [text, *factors])
        return [vocabulary.encode(self.splitter.split(line or "")) for vocabulary, line in lines]

    @property
    def fields(self) -> Sequence[str]:
        """Those of a pretrained model's prompt."""
        return self.splitter.fields if isinstance(self.splitter, HfSplitter) else ()

    def lacks(self, text: str) -> bool:
        return bool(self.vocabulary.lacking(self.splitter.split(text)))


class Tokenizers(NamedTuple):
    """A folder of ours holds one subword model, which serves both sides."""

    source: Tokenizer
    target: Tokenizer

    @classmethod
    def of(cls, splitter: Splitter, vocabularies: Sequence[Sequence[Vocabulary]]) -> "Tokenizers":
        """`vocabularies` has for each side that of the words, then those of the factors."""
        return cls(*(Tokenizer(splitter, words, factors) for words, *factors in vocabularies))

    @property
    def vocabularies(self) -> list[list[Vocabulary]]:
        return [side.vocabularies for side in self]

    @property
    def takes_raw_text(self) -> bool:
        return not isinstance(self.target.splitter, Pretokenized)

    @property
    def factor_counts(self) -> list[int]:
        return [len(side.factor_vocabularies) for side in self]

    @property
    def signature(self) -> str | None:
        """How a pretrained model's prompt affects the tokens of a line. A native model has none."""
        signatures = [side.splitter.signature for side in self if isinstance(side.splitter, HfSplitter)]
        return " ".join(signatures) or None

    @property
    def may_lack_characters(self) -> bool:
        """Whether it takes raw text, has no bytes of ours to spell with, and can be extended."""
        splitter = self.target.splitter
        return (
            splitter.spells
            if isinstance(splitter, HfSplitter)
            else isinstance(splitter, Subwords) and not splitter.byte_pieces()
        )

    def keeping(self, characters: Container[str] | None) -> "Tokenizers":
        """See `HfSplitter.keeping`. Our own subwords change no character."""
        return Tokenizers(
            *(
                replace(side, splitter=side.splitter.keeping(characters))
                if isinstance(side.splitter, HfSplitter)
                else side
                for side in self
            )
        )

    def with_vocabularies(self, vocabularies: Sequence[Sequence[Vocabulary]]) -> "Tokenizers":
        sides = zip(self, vocabularies, strict=True)
        return Tokenizers(*(Tokenizer(side.splitter, words, factors) for side, (words, *factors) in sides))

    def with_tokens_in(self, folder: Path) -> "Tokenizers":
        """A pretrained model's tokenizers, with the vocabularies of prepared data."""
        sides = zip(self, _SIDE_NAMES, strict=True)
        stored = [[side.vocabulary.with_tokens(read_tokens(folder / vocabulary_name(name)))] for side, name in sides]
        return self.with_vocabularies(stored).keeping(set(stored[1][0].tokens))

    def row_splitter(self, is_tagged: bool, has_rejected: bool = False) -> "RowSplitter":
        return RowSplitter([side.splitter for side in self], self.factor_counts, is_tagged, has_rejected)

    def files(self) -> dict[str, bytes]:
        files = {
            vocabulary_name(side, number): vocabulary.to_json()
            for side, vocabularies in zip(_SIDE_NAMES, self.vocabularies, strict=True)
            for number, vocabulary in enumerate(vocabularies)
        }
        if isinstance(self.target.splitter, Subwords):
            files[SUBWORD_MODEL_NAME] = self.target.splitter.model
        return files

    def warnings(self) -> list[str]:
        """Raw text shows in a vocabulary of whole words as many words with punctuation attached."""
        for vocabulary in () if self.takes_raw_text else (self.source.vocabulary, self.target.vocabulary):
            words = [token for token in vocabulary.tokens if not token.startswith("<")]
            attached = [word for word in words if word[-2:-1].isalpha() and word[-1] in _PUNCTUATION]
            is_split = any(word.endswith("@@") or word.startswith("▁") for word in words)
            if len(attached) > _RAW_SHARE * len(words) and not is_split:
                return [
                    f"The text does not look tokenized: its vocabulary has {len(words):,} whole words, "
                    f"{len(attached):,} of them with punctuation attached, such as {attached[0]!r}. "
                    "For raw text, add --subword unigram."
                ]
        return []

    def is_extension_of(self, other: "Tokenizers") -> bool:
        """Whether every id of `other` means the same here."""
        splitters = self.target.splitter, other.target.splitter
        new, old = (splitter.pieces() if isinstance(splitter, Subwords) else [] for splitter in splitters)
        if self.factor_counts != other.factor_counts or bool(new) != bool(old) or new[: len(old)] != old:
            return False
        ours, theirs = ([table.tokens for side in both.vocabularies for table in side] for both in (self, other))
        return all(tokens[: len(first)] == first for tokens, first in zip(ours, theirs, strict=True))

    @classmethod
    def read(cls, folder: Path, raw_text: bool, factor_counts: Sequence[int] = (0, 0)) -> "Tokenizers":
        vocabularies = [
            [Vocabulary.read(folder / vocabulary_name(side, number)) for number in range(count + 1)]
            for side, count in zip(_SIDE_NAMES, factor_counts, strict=True)
        ]
        return cls.of(Subwords.read(folder / SUBWORD_MODEL_NAME) if raw_text else Pretokenized(), vocabularies)


@dataclass(frozen=True)
class RowSplitter:
    """From the rows of a parallel text to tokens."""

    #: The source's, then the target's
    splitters: Sequence[Splitter]
    factor_counts: Sequence[int]
    is_tagged: bool
    has_rejected: bool = False

    @property
    def columns(self) -> list[list[int]]:
        """For each side, where a row has its words and its factors."""
        sources, targets = self.factor_counts
        return [[0, *range(2, 2 + sources)], [1, *range(2 + sources, 2 + sources + targets)]]

    def split_source(self, row: Sequence[str]) -> list[str]:
        """A row has the fields of the prompt after its target."""
        if isinstance(splitter := self.splitters[0], HfSplitter) and splitter.fields:
            return splitter.split(row[0], dict(zip(splitter.fields, row[2:], strict=False)))
        return splitter.split(row[0])

    def split_rejected(self, row: Sequence[str]) -> list[str]:
        """One that is blank or equals the target has no tokens, since it would teach nothing."""
        tag, target = split_tag(row[1]) if self.is_tagged else ("", row[1])
        rejected = split_tag(row[-1])[1] if tag and row[-1].startswith(f"{tag} ") else row[-1]
        return [] if rejected.split() in ([], target.split()) else self.split_target(f"{tag} {rejected}".lstrip())

    def split_target(self, line: str) -> list[str]:
        """A tag is one token, whatever the subwords are."""
        if not self.is_tagged:
            return self.splitters[1].split(line)
        tag, rest = split_tag(line)
        return [tag, *self.splitters[1].split(rest)] if tag else []


def split_tag(line: str) -> tuple[str, str]:
    tag, rest = (*line.split(maxsplit=1), "", "")[:2]
    return tag, rest


@dataclass(frozen=True)
class Frame:
    """The ids around a pair that a pretrained model expects. A corpus is stored without them."""

    before_source: tuple[int, ...]
    after_source: tuple[int, ...]
    #: The decoder starts from the first. The others are labels in training, and are forced in decoding.
    before_target: tuple[int, ...]
    #: A search ends at the first of these.
    after_target: tuple[int, ...]

    @classmethod
    def of(cls, *parts: Sequence[int]) -> "Frame":
        return cls(*map(tuple, parts))

    @property
    def lengths(self) -> tuple[int, int]:
        """The positions that it adds to the source, and to the decoder's input."""
        return len(self.before_source) + len(self.after_source), len(self.before_target) + len(self.after_target) - 1
