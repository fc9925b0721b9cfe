"""A recognizer's output units: characters, words or subwords."""

import collections
import functools
import logging
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from sockeye_like.storage.lines import split_tokens
from sockeye_like.tokenizers.options import SubwordOptions
from sockeye_like.tokenizers.splitters import SUBWORD_MODEL_NAME, Pretokenized, Splitter, Subwords
from sockeye_like.tokenizers.vocabulary import RESERVED, SpecialIds, Vocabulary, vocabulary_name

logger = logging.getLogger(__name__)

#: SentencePiece's sign for a space, which characters use too
SPACE = "▁"


class Labeling(Protocol):
    """What preparing a corpus needs of a model's units."""

    @property
    def kind(self) -> str: ...

    def encode(self, text: str) -> list[int]: ...

    def files(self) -> dict[str, bytes]: ...


class Characters:
    def split(self, line: str) -> list[str]:
        return list(SPACE.join(split_tokens(line)))

    def join(self, tokens: Sequence[str]) -> str:
        return " ".join(split_tokens("".join(tokens).replace(SPACE, " ")))


@dataclass(frozen=True)
class Units:
    #: char, word or subword
    kind: str
    splitter: Splitter
    vocabulary: Vocabulary

    @property
    def special(self) -> SpecialIds:
        """The special ids. The padding is also the blank of CTC and of a transducer, which take it to be 0."""
        return self.vocabulary.special

    @property
    def silent(self) -> list[int]:
        """The classes beside the blank that stand for no text."""
        return [self.special.unknown, self.special.start, self.special.end]

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode(self.splitter.split(composed(text)))

    def words(self, ids: Sequence[int]) -> list[tuple[str, int, int]]:
        """Each word, with the places of its first and its last unit."""
        tokens, groups = self.vocabulary.decode(ids), list[list[int]]()
        for place, token in enumerate(tokens):
            if not groups or self.kind == "word" or token.startswith(SPACE):
                groups.append([])
            if token != SPACE or self.kind == "word":
                groups[-1].append(place)
        words = [(self.splitter.join([tokens[place] for place in group]), group) for group in groups]
        return [(word, group[0], group[-1]) for word, group in words if word]

    @property
    def pieces(self) -> list[tuple[str, bool]]:
        """Each unit's part of a word, and whether it begins one."""
        if self.kind == "word":
            return [(token, True) for token in self.vocabulary.tokens]
        return [(token.replace(SPACE, ""), token.startswith(SPACE)) for token in self.vocabulary.tokens]

    @functools.cached_property
    def separator(self) -> int | None:
        """The label that stands between words, where one does."""
        (label,) = self.vocabulary.encode([SPACE])
        return label if self.kind == "char" and label != self.special.unknown else None

    @property
    def examples(self) -> str:
        return " ".join(self.vocabulary.tokens[len(RESERVED) :][:6])

    def extended(self, transcripts: Iterable[str]) -> "Units":
        counts = collections.Counter(token for text in transcripts for token in self.splitter.split(composed(text)))
        return Units(self.kind, self.splitter, self.vocabulary.extended(counts, 0, 1, 1))

    def begins_with(self, other: "Units", may_be_longer: bool) -> bool:
        tokens, prefix = self.vocabulary.tokens, other.vocabulary.tokens
        return (tokens[: len(prefix)] if may_be_longer else tokens) == prefix

    def files(self) -> dict[str, bytes]:
        subwords = {SUBWORD_MODEL_NAME: self.splitter.model} if isinstance(self.splitter, Subwords) else {}
        return {vocabulary_name("trg"): self.vocabulary.to_json(), **subwords}

    @classmethod
    def read(cls, folder: Path, kind: str) -> "Units":
        splitter = Subwords.read(folder / SUBWORD_MODEL_NAME) if kind == "subword" else _plain(kind)
        return cls(kind, splitter, Vocabulary.read(folder / vocabulary_name("trg")))

    @classmethod
    def learn(cls, transcripts: Iterable[str], units: str, options: SubwordOptions) -> "Units":
        texts, kind = list(map(composed, transcripts)), "subword"
        splitter: Splitter
        if options.learned:
            # The size grows to hold the alphabet and SentencePiece's three symbols, so one preset suits every script.
            least = len({SPACE, *"".join(texts)} - {" "}) + 3
            if least > options.subword_vocab_size:
                logger.info("The characters alone fill --subword-vocab-size, so it is raised to %d.", least)
            splitter = Subwords.learn(texts, options.learned, max(least, options.subword_vocab_size))
        elif options.subword_model:
            splitter = Subwords.read(options.subword_model)
        else:
            kind, splitter = units, _plain(units)
        counts = collections.Counter(token for text in texts for token in splitter.split(text))
        return cls(kind, splitter, Vocabulary.from_counts(counts, limit=0, min_count=1, multiple_of=1))


def composed(text: str) -> str:
    """Normalizes text so that an accented letter is one unit, however it was typed."""
    return unicodedata.normalize("NFC", text)


def _plain(kind: str) -> Splitter:
    return Characters() if kind == "char" else Pretokenized()
