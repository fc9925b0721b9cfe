"""What was kept of a parallel text, and what was dropped and why."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sockeye_like.core.errors import UserError
from sockeye_like.data.corpus import Integers
from sockeye_like.data.lines import LINES_NAMED, describe_lines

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
    #: Those among the kept that augmentation has made
    variants: int = 0

    @property
    def seen(self) -> int:
        return self.kept - self.variants + self.blank + self.too_long

    def admit(
        self, source_lengths: Integers, target_lengths: Integers, lines: Integers | None = None
    ) -> NDArray[np.bool_]:
        """Count the next `lines` of the text, and tell which of them to keep."""
        lines = np.arange(len(target_lengths)) + self.seen + 1 if lines is None else lines
        blank = ((source_lengths == 0) & (self.max_lengths[0] > 0)) | (target_lengths == 0)
        too_long = ~blank & ((source_lengths > self.max_lengths[0]) | (target_lengths > self.max_lengths[1]))
        keep: NDArray[np.bool_] = ~(blank | too_long)
        self.blank += int(blank.sum())
        self.too_long += int(too_long.sum())
        for named, dropped in ((self.first_blank_lines, blank), (self.first_long_lines, too_long)):
            named += lines[dropped][: LINES_NAMED - len(named)].tolist()
        self._count(source_lengths[keep], target_lengths[keep])
        return keep

    def admit_variants(self, source_lengths: Integers, target_lengths: Integers) -> NDArray[np.bool_]:
        """Of augmentation. One that does not fit is no loss to the user."""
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
        sides = [
            f"  {side}: {tokens:,} tokens, {100 * unknown / tokens:.2f}% unknown, longest {longest}"
            for side, tokens, unknown, longest in zip(
                ("source", "target"), self.tokens, self.unknown, self.longest, strict=True
            )
            if tokens
        ]
        added = [f"  {self.variants:,} more are variants of them, from --text-augmentation"] if self.variants else []
        return [f"{title}: {self.kept - self.variants:,} {self._noun}s kept, {self._dropped()}", *added, *sides]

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
