"""The tokenizer and the vocabularies that together turn parallel text into ids, and their files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sockeye_like.data.parallel_text import split_tag
from sockeye_like.data.tokenizers import SUBWORD_MODEL_NAME, Pretokenized, Subwords, Tokenizer
from sockeye_like.data.vocabulary import Vocabulary, vocabulary_name


@dataclass(frozen=True)
class Codec:
    tokenizer: Tokenizer
    #: For each side: that of the words, then those of the factors
    vocabularies: Sequence[Sequence[Vocabulary]]

    @property
    def source(self) -> Vocabulary:
        return self.vocabularies[0][0]

    @property
    def target(self) -> Vocabulary:
        return self.vocabularies[1][0]

    @property
    def takes_raw_text(self) -> bool:
        return isinstance(self.tokenizer, Subwords)

    @property
    def factor_counts(self) -> list[int]:
        return [len(side) - 1 for side in self.vocabularies]

    def files(self) -> dict[str, bytes]:
        files = {
            vocabulary_name(side, number): vocabulary.to_json()
            for side, vocabularies in zip(("src", "trg"), self.vocabularies, strict=True)
            for number, vocabulary in enumerate(vocabularies)
        }
        if isinstance(self.tokenizer, Subwords):
            files[SUBWORD_MODEL_NAME] = self.tokenizer.model
        return files

    def is_extension_of(self, other: "Codec") -> bool:
        """Whether every id of `other` means the same here."""
        if (
            self.factor_counts != other.factor_counts
            or len({one.files().get(SUBWORD_MODEL_NAME) for one in (self, other)}) > 1
        ):
            return False
        ours, theirs = ([one.tokens for side in codec.vocabularies for one in side] for codec in (self, other))
        return all(own[: len(old)] == old for own, old in zip(ours, theirs, strict=True))

    @classmethod
    def read(cls, folder: Path, raw_text: bool, factor_counts: Sequence[int] = (0, 0)) -> "Codec":
        vocabularies = [
            [Vocabulary.read(folder / vocabulary_name(side, number)) for number in range(count + 1)]
            for side, count in zip(("src", "trg"), factor_counts, strict=True)
        ]
        return cls(Subwords.read(folder / SUBWORD_MODEL_NAME) if raw_text else Pretokenized(), vocabularies)


@dataclass(frozen=True)
class RowSplitter:
    """From the rows of a parallel text to tokens."""

    tokenizer: Tokenizer
    factor_counts: Sequence[int]
    is_tagged: bool

    @property
    def columns(self) -> list[list[int]]:
        """For each side, where a row has its words and its factors."""
        sources, targets = self.factor_counts
        return [[0, *range(2, 2 + sources)], [1, *range(2 + sources, 2 + sources + targets)]]

    def split_target(self, line: str) -> list[str]:
        """A tag is one token, whatever the subwords are."""
        if not self.is_tagged:
            return self.tokenizer.split(line)
        tag, rest = split_tag(line)
        return [tag, *self.tokenizer.split(rest)] if tag else []
