"""The tokenizer and the two vocabularies that together turn parallel text into ids, and their files."""

from dataclasses import dataclass
from pathlib import Path

from sockeye_like.data.tokenizers import SUBWORD_MODEL_NAME, Pretokenized, Subwords, Tokenizer
from sockeye_like.data.vocabulary import Vocabulary, vocabulary_name


@dataclass(frozen=True)
class Codec:
    tokenizer: Tokenizer
    source: Vocabulary
    target: Vocabulary

    @property
    def takes_raw_text(self) -> bool:
        return isinstance(self.tokenizer, Subwords)

    def files(self) -> dict[str, bytes]:
        files = {vocabulary_name("src"): self.source.to_json(), vocabulary_name("trg"): self.target.to_json()}
        if isinstance(self.tokenizer, Subwords):
            files[SUBWORD_MODEL_NAME] = self.tokenizer.model
        return files

    @classmethod
    def read(cls, folder: Path, raw_text: bool) -> "Codec":
        return cls(
            Subwords.read(folder / SUBWORD_MODEL_NAME) if raw_text else Pretokenized(),
            Vocabulary.read(folder / vocabulary_name("src")),
            Vocabulary.read(folder / vocabulary_name("trg")),
        )
