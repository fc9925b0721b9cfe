"""A prepared parallel corpus: flat arrays, the tokenizers' files, and ``data.json`` with its statistics."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction, describe_directions, is_same_direction
from sockeye_like.data.corpus import Integers, ParallelCorpus, Sequences
from sockeye_like.data.prepared_folder import (
    DROPPED_NAME,
    INFO_NAME,
    LENGTH_TYPE,
    START_TYPE,
    Arrays,
    check_files,
    read_info,
    unusable,
    write_info,
)
from sockeye_like.storage.lines import LINES_NAMED, describe_lines
from sockeye_like.tokenizers.options import SIDES
from sockeye_like.tokenizers.splitters import SUBWORD_MODEL_NAME
from sockeye_like.tokenizers.tokenizer import REJECTED, Tokenizers

_WARNING_SHARE = 0.05


@dataclass
class Statistics:
    """Lists of two hold the source's figure and the target's. A language model's source has a limit of 0."""

    max_lengths: list[int]
    kept: int = 0
    blank: int = 0
    too_long: int = 0
    first_blank_lines: list[int] = field(default_factory=list)
    first_long_lines: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=lambda: [0, 0])
    unknown: list[int] = field(default_factory=lambda: [0, 0])
    longest: list[int] = field(default_factory=lambda: [0, 0])
    ratio_sum: float = 0.0
    ratio_square_sum: float = 0.0
    #: How many of the kept pairs augmentation has made, and how many of those have terms
    variants: int = 0
    with_terms: int = 0
    rejected_tokens: int = 0

    @property
    def seen(self) -> int:
        return self.kept - self.variants + self.blank + self.too_long

    def admit(self, lengths: Sequence[Integers], lines: Integers | None = None) -> NDArray[np.bool_]:
        """Count the next `lines` of the text, and tell which to keep. `lengths` may end with the rejected ones."""
        source_lengths, target_lengths, *rejected = lengths
        longer = np.maximum(target_lengths, lengths[-1])
        lines = np.arange(len(target_lengths)) + self.seen + 1 if lines is None else lines
        blank = ((source_lengths == 0) & (self.max_lengths[0] > 0)) | (target_lengths == 0)
        too_long = ~blank & ((source_lengths > self.max_lengths[0]) | (longer > self.max_lengths[1]))
        keep: NDArray[np.bool_] = ~(blank | too_long)
        self.blank += int(blank.sum())
        self.too_long += int(too_long.sum())
        for named, dropped in ((self.first_blank_lines, blank), (self.first_long_lines, too_long)):
            named += lines[dropped][: LINES_NAMED - len(named)].tolist()
        self._count(source_lengths[keep], target_lengths[keep])
        self.rejected_tokens += sum(int(side[keep].sum()) for side in rejected)
        self.longest[1] = max(self.longest[1], int(longer[keep].max(initial=0)))
        return keep

    def admit_variants(self, source_lengths: Integers, target_lengths: Integers) -> NDArray[np.bool_]:
        """`admit` for the variants of augmentation. Those that are too long do not count as dropped."""
        keep: NDArray[np.bool_] = (source_lengths <= self.max_lengths[0]) & (target_lengths <= self.max_lengths[1])
        self._count(source_lengths[keep], target_lengths[keep])
        self.variants += int(keep.sum())
        return keep

    def _count(self, source_lengths: Integers, target_lengths: Integers) -> None:
        self.kept += len(target_lengths)
        for side, lengths in enumerate((source_lengths, target_lengths)):
            self.tokens[side] += int(lengths.sum())
            self.longest[side] = max(self.longest[side], int(lengths.max(initial=0)))
        ratios = (target_lengths + 1) / (source_lengths + 1)
        self.ratio_sum += math.fsum(ratios)
        self.ratio_square_sum += math.fsum(ratios * ratios)

    @property
    def length_ratio(self) -> tuple[float, float]:
        """Mean and standard deviation of target length over source length, end symbols included."""
        mean = self.ratio_sum / self.kept
        return round(mean, 9), round(math.sqrt(max(0.0, self.ratio_square_sum / self.kept - mean * mean)), 9)

    def require_pairs(self, name: str, more_than: int = 0) -> None:
        if self.kept <= more_than:
            raise UserError(
                f"No {self._noun} of {name} is left: {self._dropped()}. Raise --max-seq-len or check the files."
            )

    def summary(self, title: str) -> list[str]:
        count, *details = self.sizes(title)
        return [f"{count} kept, {self._dropped()}", *details]

    def sizes(self, title: str) -> list[str]:
        sides = [
            f"  {side}: {tokens:,} tokens, {100 * unknown / tokens:.2f}% unknown, longest {longest}"
            for side, tokens, unknown, longest in zip(SIDES, self.tokens, self.unknown, self.longest, strict=True)
            if tokens
        ]
        kinds = {"text": self.variants - self.with_terms, "term": self.with_terms}
        added = [
            f"  {count:,} more are variants of them, from --{kind}-augmentation"
            for kind, count in kinds.items()
            if count
        ]
        return [f"{title}: {self.kept - self.variants:,} {self._noun}s", *added, *sides]

    def warnings(self, title: str) -> list[str]:
        share = (self.blank + self.too_long) / self.seen
        if share <= _WARNING_SHARE:
            return []
        return [f"{title}: {share:.1%} of the {self._noun}s are left out: {self._dropped()}."]

    @property
    def _noun(self) -> str:
        return "pair" if self.max_lengths[0] else "line"

    def _dropped(self) -> str:
        limit = ":".join(map(str, filter(None, self.max_lengths)))
        reasons = [
            describe_lines(count, reason, lines)
            for count, reason, lines in (
                (self.blank, "with a blank side", self.first_blank_lines),
                (self.too_long, f"over --max-seq-len {limit}", self.first_long_lines),
            )
            if count
        ]
        return f"{self.blank + self.too_long:,} dropped" + (": " + " and ".join(reasons) if reasons else "")


@dataclass(frozen=True)
class TextInfo:
    """The content of ``data.json``. Its field names are stored."""

    #: The fingerprint of the text
    text: str
    #: The settings that shaped the result; files appear as their digests
    recipe: dict[str, Any]
    #: The digest of each file of the tokenizers
    codec_files: dict[str, str]
    id_types: list[str]
    #: For each side, how many ids a token has: one for the word and one for each factor
    factors: list[int]
    #: The pairs that were kept of each corpus
    corpora: list[int]
    statistics: Statistics
    #: The lines of the data report, and its warnings
    report: list[str]
    warnings: list[str]
    #: How many rows --clean has dropped
    dropped: int
    #: The digest of each file of the validation text that was held out
    held_out_files: dict[str, str]
    #: Whether many sources have several sentences
    has_paragraphs: bool
    #: The languages of each corpus's two sides, as far as they were given
    languages: list[list[str | None]]
    #: Whether the program that wrote it could read the inline codes of TMX
    knows_inline_codes: bool = True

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
        if self.recipe["pretrained"] != (inherited and inherited.signature):
            raise UserError(
                f"{folder} was prepared for another kind of model or prompt. Give prepare_data and train the same "
                "--finetune, --prompt, languages and --extend-vocab."
            )

    def check_languages(self, folder: Path, directions: Sequence[Direction]) -> None:
        """There is one of the `directions` for each corpus, or one for all."""
        for number, (stored, wanted) in enumerate(zip(self.languages, itertools.cycle(directions)), 1):
            if not is_same_direction(stored, wanted):
                found = f"{describe_directions([stored])}, not {describe_directions([wanted])}"
                raise UserError(
                    f"Corpus {number} of {folder} is {found}. Give prepare_data and train the same languages."
                )

    def read_tokenizers(self, folder: Path, inherited: Tokenizers | None) -> Tokenizers:
        if inherited and inherited.signature:
            return inherited.with_tokens_in(folder)
        return Tokenizers.read(folder, self.raw_text, self.factor_counts)

    def write(self, folder: Path) -> None:
        write_info(folder, "translation" if self.statistics.max_lengths[0] else "lm", dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path, task: str) -> "TextInfo":
        content = read_info(folder, task)
        try:
            content["statistics"] = Statistics(**content["statistics"])
            return cls(**content)
        except (TypeError, KeyError) as error:
            raise unusable(folder, f"{INFO_NAME} is damaged") from error


@dataclass(frozen=True)
class PreparedCorpus:
    info: TextInfo
    tokenizers: Tokenizers
    corpus: ParallelCorpus

    @classmethod
    def open(
        cls, folder: Path, task: str = "translation", in_memory: bool = False, inherited: Tokenizers | None = None
    ) -> "PreparedCorpus":
        """A pretrained model's tokenizers are not stored with the data, and must be `inherited`."""
        info = TextInfo.read(folder, task)
        info.check_tokenizers(folder, inherited)
        check_files(folder, info.codec_files | info.held_out_files)
        pairs, tokens, arrays = info.statistics.kept, info.statistics.tokens, Arrays(folder)
        names = [(0, SIDES[0], tokens[0]), (1, SIDES[1], tokens[1])]
        names += [(1, REJECTED, info.statistics.rejected_tokens)] if info.recipe["preference_loss"] else []
        sides = (
            Sequences(
                arrays.by_blocks(f"{name}.ids", info.id_types[side], (count, info.factors[side]), in_memory),
                arrays.by_blocks(f"{name}.starts", START_TYPE, (pairs,), in_memory),
                arrays.by_blocks(f"{name}.lengths", LENGTH_TYPE, (pairs,), in_memory),
            )
            for side, name, count in names
        )
        return cls(info, info.read_tokenizers(folder, inherited), ParallelCorpus(*sides))

    def check(self) -> None:
        """Checks all the arrays now, instead of block by block as they are used."""
        for side in filter(None, vars(self.corpus).values()):
            side.check()
