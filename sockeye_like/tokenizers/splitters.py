"""From lines to tokens and back: at white space for text that comes split, by SentencePiece for raw text."""

import functools
import importlib
import io
import itertools
import math
import random
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import sentencepiece

from sockeye_like.core.errors import UserError
from sockeye_like.storage.lines import split_tokens
from sockeye_like.tokenizers.vocabulary import Vocabulary

SUBWORD_MODEL_NAME = "subword.model"
#: SentencePiece learns nothing from a longer line.
_MOST_BYTES = 4192
_WORD_START = "▁"
_LONGEST_PIECE = 32


class Splitter(Protocol):
    def split(self, line: str) -> list[str]: ...

    def join(self, tokens: Sequence[str]) -> str: ...


class Pretokenized:
    def split(self, line: str) -> list[str]:
        return split_tokens(line)

    def join(self, tokens: Sequence[str]) -> str:
        return " ".join(tokens)


class Subwords:
    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.load_from_serialized_proto(model)

    def split(self, line: str) -> list[str]:
        pieces: list[str] = self._processor.encode(_normalized(line), out_type=str)
        return pieces

    def join(self, tokens: Sequence[str]) -> str:
        # Byte pieces can spell a line break, which would shift every later line of the output.
        return " ".join(split_tokens(self._processor.decode_pieces(list(tokens)))) if tokens else ""

    def scores(self) -> dict[str, float]:
        """The scores of the pieces that spell text: log-probabilities in a unigram model, and priorities in BPE."""
        pieces = self._processor
        special = pieces.is_control, pieces.is_unknown, pieces.is_unused, pieces.is_byte
        plain = (index for index in range(len(pieces)) if not any(is_it(index) for is_it in special))
        return {pieces.id_to_piece(index): pieces.get_score(index) for index in plain}

    def pieces(self) -> list[tuple[str, float]]:
        """Every piece, with its score."""
        pieces = self._processor
        return [(pieces.id_to_piece(index), pieces.get_score(index)) for index in range(len(pieces))]

    def byte_pieces(self) -> list[str]:
        return [piece for index, (piece, _) in enumerate(self.pieces()) if self._processor.is_byte(index)]

    def lacks(self, text: str) -> bool:
        return self._processor.unk_id() in self._processor.encode(text)

    def extended(self, lines: Iterable[str], most: int = 0) -> "Subwords":
        """A model with up to `most` pieces more, by default half as many as it has.

        Each has a character that was no piece, so any other text is split as before.
        """
        words = [
            word
            for line in lines
            for word in split_tokens(self._processor.normalize(_normalized(line)).replace("▁", " "))
        ]
        new = set(itertools.chain.from_iterable(words)) - {piece for piece, _ in self.pieces()}
        if not new:
            return self
        words, is_bpe = [word for word in words if not new.isdisjoint(word)], self.is_bpe()
        size = len(set(itertools.chain.from_iterable(words))) + 4 + (most or len(self._processor) // 2)
        learned = Subwords.learn(words, "bpe" if is_bpe else "unigram", size)
        model = importlib.import_module("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(self.model)
        # BPE's new merges come after all the old ones.
        offset = min(self.scores().values()) - 1 if is_bpe else 0.0
        for piece, score in learned.scores().items():
            if not new.isdisjoint(piece):
                model.pieces.add(piece=piece, score=score + offset)
        return Subwords(model.SerializeToString())

    def is_bpe(self) -> bool:
        """BPE's scores are ranks, and so whole numbers."""
        return all(score.is_integer() for score in self.scores().values())

    @classmethod
    def read(cls, path: str | Path) -> "Subwords":
        try:
            return cls(Path(path).read_bytes())
        except OSError as error:
            raise UserError(f"Cannot read the subword model {path}: {error.strerror}.") from error
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{path} is not a SentencePiece model. Give the .model file, not the .vocab.") from error

    @classmethod
    def learn(cls, lines: Iterable[str], model_type: str, size: int, byte_fallback: bool = False) -> "Subwords":
        model = io.BytesIO()
        # A model stores the options that it was given, so passing False would change its file.
        for_bytes: dict[str, Any] = {"byte_fallback": True} if byte_fallback else {}
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter([part for line in lines for part in _short_parts(_normalized(line))]),
                model_writer=model,
                model_type=model_type,
                vocab_size=size + (256 if byte_fallback else 0),
                hard_vocab_limit=False,
                character_coverage=1.0,
                # The usual NFKC would rewrite the target text: full-width commas, superscripts, ellipses.
                normalization_rule_name="identity",
                # The result depends on this number, so it must not follow the machine.
                num_threads=16,
                minloglevel=2,
                **for_bytes,
            )
        except (RuntimeError, ValueError) as error:
            if "required_chars" in str(error):
                raise UserError(
                    f"--subword-vocab-size {size} is below the number of different characters in the text. Raise it."
                ) from error
            raise UserError(f"SentencePiece cannot learn from this text: {error}") from error
        return cls(model.getvalue())


def join_marked_subwords(line: str) -> str:
    """Whole words from text that other tools split, with subword-nmt's ``@@`` or SentencePiece's ``▁``."""
    tokens = split_tokens(line)
    if any(token.startswith("▁") for token in tokens):
        return " ".join(split_tokens("".join(tokens).replace("▁", " ")))
    return (" ".join(tokens) + " ").replace("@@ ", "").strip()


class SubwordSampler:
    """Splits words at random. `strength` is a unigram model's smoothing exponent, or the chance to skip a merge.

    Only pieces of the vocabulary come out; a word that cannot be split into those stays as it was.
    """

    def __init__(self, subwords: Subwords, vocabulary: Vocabulary, strength: float) -> None:
        self._scores, self._strength, self._tokens = subwords.scores(), strength, vocabulary.tokens
        self._ids = {token: index for index, token in enumerate(vocabulary.tokens) if token in self._scores}
        self._special = vocabulary.special
        self._split = self._by_dropping_merges if subwords.is_bpe() else self._by_weight
        self._lattice = functools.lru_cache(2**16)(self._lattice_of)

    def resplit(self, ids: Sequence[int], chance: random.Random) -> list[int]:
        result: list[int] = []
        for word in self._words(ids):
            is_plain = all(index not in self._special and self._tokens[index] in self._scores for index in word)
            pieces = self._split("".join(self._tokens[index] for index in word), chance) if is_plain else []
            result += [self._ids[piece] for piece in pieces] if pieces and self._ids.keys() >= set(pieces) else word
        return result

    def _words(self, ids: Sequence[int]) -> Iterator[Sequence[int]]:
        starts = [place for place, index in enumerate(ids) if not place or self._tokens[index].startswith(_WORD_START)]
        return (ids[start:end] for start, end in itertools.pairwise([*starts, len(ids)]))

    def _by_weight(self, word: str, chance: random.Random) -> list[str]:
        """Each split is as likely as the product of its pieces' probabilities, to the power of the strength."""
        lattice, pieces, end = self._lattice(word), list[str](), len(word)
        while end and lattice[end][0]:
            (start,) = chance.choices(*lattice[end])
            pieces.append(word[start:end])
            end = start
        return pieces[::-1]

    def _lattice_of(self, word: str) -> list[tuple[list[int], list[float]]]:
        """For each place: where a piece that ends there may start, and the weight of all splits that go that way."""
        totals, lattice = [0.0], [(list[int](), list[float]())]
        for end in range(1, len(word) + 1):
            reached = (start for start in range(max(0, end - _LONGEST_PIECE), end) if totals[start] > -math.inf)
            starts = [start for start in reached if word[start:end] in self._ids]
            ways = [totals[start] + self._strength * self._scores[word[start:end]] for start in starts]
            best = max(ways, default=-math.inf)
            weights = [math.exp(way - best) for way in ways]
            totals.append(best + math.log(sum(weights) or 1))
            lattice.append((starts, weights))
        return lattice

    def _by_dropping_merges(self, word: str, chance: random.Random) -> list[str]:
        """BPE dropout (Provilkov et al., 2020)."""
        pieces = list(word)
        while merges := [
            (score, -place)
            for place, pair in enumerate(itertools.pairwise(pieces))
            if (score := self._scores.get(pair[0] + pair[1])) is not None and chance.random() >= self._strength
        ]:
            place = -max(merges)[1]
            pieces[place : place + 2] = [pieces[place] + pieces[place + 1]]
        return pieces


def _normalized(line: str) -> str:
    return unicodedata.normalize("NFC", " ".join(split_tokens(line)))


def _short_parts(line: str) -> Iterator[str]:
    # A character has at most four bytes.
    most = _MOST_BYTES // 4
    if len(line) <= most or len(line.encode()) <= _MOST_BYTES:
        yield line
    else:
        yield from re.findall(rf"\S.{{0,{most - 1}}}(?= |$)|\S{{{most}}}", line)
