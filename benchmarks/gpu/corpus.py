"""Made-up sentence pairs. By default they have about the lengths and the vocabulary of WMT's English and German."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LONGEST = 95
_VALIDATION_PAIRS = 32


@dataclass(frozen=True)
class Corpus:
    folder: Path
    vocabulary_size: int
    #: Of the training pairs, as the numbers of their words
    sources: list[NDArray[np.int64]]
    targets: list[NDArray[np.int64]]

    @classmethod
    def write(
        cls, folder: Path, pairs: int, vocabulary_size: int = 32_000, mean_length: int = 28, mismatch: float = 0.15
    ) -> "Corpus":
        """Targets follow their sources word by word. Without a `mismatch` in their lengths, that can be learned."""
        random, count = np.random.default_rng(0), pairs + _VALIDATION_PAIRS
        spread = 0.55
        lengths = random.lognormal(np.log(mean_length) - spread**2 / 2, spread, count).round().clip(1, _LONGEST)
        target_lengths = (lengths * random.normal(1, mismatch, count)).round().clip(1, _LONGEST).astype(int)
        zipf = 1 / np.arange(1, vocabulary_size + 1)
        words = random.choice(vocabulary_size, int(lengths.sum()), p=zipf / zipf.sum())
        # Each word comes at least once in the training text.
        words[random.choice(int(lengths[:pairs].sum()), vocabulary_size, replace=False)] = np.arange(vocabulary_size)
        sources = np.split(words, lengths.cumsum().astype(int)[:-1])
        targets = [
            np.resize(vocabulary_size - 1 - one, size) for one, size in zip(sources, target_lengths, strict=True)
        ]
        folder.mkdir(parents=True)
        for side, rows in (("src", sources), ("trg", targets)):
            lines = [" ".join(map(spelled, row.tolist())) + "\n" for row in rows]
            (folder / f"train.{side}").write_text("".join(lines[:pairs]))
            (folder / f"val.{side}").write_text("".join(lines[pairs:]))
        return cls(folder, vocabulary_size, sources[:pairs], targets[:pairs])

    def lines(self, name: str) -> list[str]:
        return (self.folder / name).read_text().splitlines()


def spelled(word: int) -> str:
    return f"w{word}"


def text_files(folder: Path) -> dict[str, Any]:
    """As settings of a run."""
    names = {
        "source": "train.src",
        "target": "train.trg",
        "validation_source": "val.src",
        "validation_target": "val.trg",
    }
    return {setting: str(folder / name) for setting, name in names.items()}
