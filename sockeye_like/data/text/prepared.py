"""A prepared parallel corpus: flat arrays, the tokenizers' files, and ``data.json``, which is written last."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sockeye_like.config.pretrained import Direction
from sockeye_like.config.text import SIDES
from sockeye_like.core.errors import UserError
from sockeye_like.data.corpus import ParallelCorpus, Sequences
from sockeye_like.data.prepared_folder import (
    DROPPED_NAME,
    LENGTH_TYPE,
    MANIFEST_NAME,
    START_TYPE,
    Arrays,
    check_files,
    read_description,
    unusable,
    write_description,
)
from sockeye_like.data.text.scripts import describe_directions, is_same_direction
from sockeye_like.data.text.splitters import SUBWORD_MODEL_NAME
from sockeye_like.data.text.statistics import Statistics
from sockeye_like.data.text.tokenizers import Tokenizers


@dataclass(frozen=True)
class Manifest:
    #: The fingerprint of the text
    text: str
    #: The settings that shaped the result; files appear as their digests
    recipe: dict[str, Any]
    #: The digest of each file of the tokenizers
    codec_files: dict[str, str]
    id_types: list[str]
    #: For each side, the ids that a token has
    factors: list[int]
    #: The pairs that were kept of each corpus
    corpora: list[int]
    statistics: Statistics
    #: The lines of the data report, and its warnings
    report: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: How many rows --clean has dropped
    dropped: int = 0
    #: The digest of each file of the validation text that was held out
    held_out_files: dict[str, str] = field(default_factory=dict)
    #: Whether many sources have several sentences
    has_paragraphs: bool = False
    #: Of each corpus's two sides, as far as they were given
    languages: list[list[str | None]] = field(default_factory=list)

    def summary(self, folder: Path | None) -> list[str]:
        """Without `folder`, the data is only temporary."""
        lines = list(self.report)
        if self.dropped:
            where = f"{folder / DROPPED_NAME} lists them" if folder else f"a real run lists them in {DROPPED_NAME}"
            lines.append(f"--clean has dropped {self.dropped:,}; {where}.")
        if self.held_out_files:
            where = f", in {folder / 'held_out.*'}" if folder else ""
            lines.append(f"{self.recipe['validation_size']:,} are held out for validation{where}.")
        return lines + self.statistics.summary("Training data")

    @property
    def raw_text(self) -> bool:
        return SUBWORD_MODEL_NAME in self.codec_files

    @property
    def factor_counts(self) -> list[int]:
        return [count - 1 for count in self.factors]

    def check_tokenizers(self, folder: Path, inherited: Tokenizers | None) -> None:
        if self.recipe.get("pretrained") != (inherited and inherited.signature):
            raise UserError(
                f"{folder} was prepared for another kind of model or prompt. Give prepare_data and train the same "
                "--finetune, --prompt, languages and --extend-vocab."
            )

    def check_languages(self, folder: Path, directions: Sequence[Direction]) -> None:
        """There is one of the `directions` for each corpus, or one for all."""
        for number, (own, wanted) in enumerate(zip(self.languages, itertools.cycle(directions)), 1):
            if not is_same_direction(own, wanted):
                found = f"{describe_directions([own])}, not {describe_directions([wanted])}"
                raise UserError(
                    f"Corpus {number} of {folder} is {found}. Give prepare_data and train the same languages."
                )

    def read_tokenizers(self, folder: Path, inherited: Tokenizers | None) -> Tokenizers:
        if inherited and inherited.signature:
            return inherited.with_tokens_in(folder)
        return Tokenizers.read(folder, self.raw_text, self.factor_counts)

    def write(self, folder: Path) -> None:
        write_description(folder, "translation" if self.statistics.max_lengths[0] else "lm", dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path, task: str) -> "Manifest":
        content = read_description(folder, task)
        try:
            content["statistics"] = Statistics(**content["statistics"])
            return cls(**content)
        except (TypeError, KeyError) as error:
            raise unusable(folder, f"{MANIFEST_NAME} is damaged") from error


@dataclass(frozen=True)
class PreparedCorpus:
    manifest: Manifest
    tokenizers: Tokenizers
    corpus: ParallelCorpus

    @classmethod
    def open(
        cls, folder: Path, task: str = "translation", in_memory: bool = False, inherited: Tokenizers | None = None
    ) -> "PreparedCorpus":
        """A pretrained model's tokenizers are not stored with the data, and must be `inherited`."""
        manifest = Manifest.read(folder, task)
        manifest.check_tokenizers(folder, inherited)
        check_files(folder, manifest.codec_files | manifest.held_out_files)
        pairs, tokens, arrays = manifest.statistics.kept, manifest.statistics.tokens, Arrays(folder)
        source, target = (
            Sequences(
                arrays.by_blocks(
                    f"{name}.ids", manifest.id_types[side], (tokens[side], manifest.factors[side]), in_memory
                ),
                arrays.by_blocks(f"{name}.starts", START_TYPE, (pairs,), in_memory),
                arrays.by_blocks(f"{name}.lengths", LENGTH_TYPE, (pairs,), in_memory),
            )
            for side, name in enumerate(SIDES)
        )
        return cls(manifest, manifest.read_tokenizers(folder, inherited), ParallelCorpus(source, target))

    def check(self) -> None:
        """All of it now, and not block by block as it is used."""
        self.corpus.source.check()
        self.corpus.target.check()
