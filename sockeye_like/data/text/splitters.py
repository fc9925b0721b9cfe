"""From lines to tokens and back: at white space for text that comes split, by SentencePiece for raw text."""

import io
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import sentencepiece

from sockeye_like.core.errors import UserError
from sockeye_like.data.lines import split_tokens

SUBWORD_MODEL_NAME = "subword.model"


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
        """Of the pieces that spell text: log-probabilities in a unigram model, and in BPE the merges' priorities."""
        pieces = self._processor
        special = pieces.is_control, pieces.is_unknown, pieces.is_unused, pieces.is_byte
        plain = (index for index in range(len(pieces)) if not any(is_it(index) for is_it in special))
        return {pieces.id_to_piece(index): pieces.get_score(index) for index in plain}

    def is_bpe(self) -> bool:
        """Its priorities are ranks."""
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
    def learn(cls, lines: Iterable[str], model_type: str, size: int) -> "Subwords":
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter([_normalized(line) for line in lines]),
                model_writer=model,
                model_type=model_type,
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                # The usual NFKC would rewrite the target text: full-width commas, superscripts, ellipses.
                normalization_rule_name="identity",
                # The result depends on this number, so it must not follow the machine.
                num_threads=16,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            if "required_chars" in str(error):
                raise UserError(
                    f"--subword-vocab-size {size} is below the number of different characters in the text. Raise it."
                ) from error
            raise UserError(f"SentencePiece cannot learn from this text: {error}") from error
        return cls(model.getvalue())


def _normalized(line: str) -> str:
    return unicodedata.normalize("NFC", " ".join(split_tokens(line)))


def join_marked_subwords(line: str) -> str:
    """Whole words from text that other tools split, with subword-nmt's ``@@`` or SentencePiece's ``▁``."""
    tokens = split_tokens(line)
    if any(token.startswith("▁") for token in tokens):
        return " ".join(split_tokens("".join(tokens).replace("▁", " ")))
    return (" ".join(tokens) + " ").replace("@@ ", "").strip()
