"""A prepared speech corpus: features and labels in flat arrays, the units' files, and ``data.json``, written last.

A pretrained model makes its own features. For one, each frame holds its 10 ms of 16-bit samples instead.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sockeye_like.audio.features import FRAMES_A_SECOND, Features
from sockeye_like.data.corpus import CheckedArray, Integers, Sequences
from sockeye_like.data.prepared_folder import (
    LENGTH_TYPE,
    START_TYPE,
    Arrays,
    check_files,
    read_description,
    unusable,
    write_description,
)
from sockeye_like.storage.lines import describe_lines
from sockeye_like.tokenizers.units import Units

FEATURE_TYPE, SAMPLE_TYPE, ID_TYPE = "<f2", "<i2", "<i4"
#: The key in a recipe that asks for samples
SAMPLES = "samples"


@dataclass(frozen=True)
class SpeechInfo:
    #: The fingerprint of the manifest
    listing: str
    #: The settings that shaped the result; files appear as their digests
    recipe: dict[str, Any]
    unit_kind: str
    #: The digest of each file of the units
    unit_files: dict[str, str]
    #: None for stored features
    sample_rate: int | None
    bins: int
    recordings: int
    frames: int
    labels: int
    #: The manifest's lines that were left out, by reason
    dropped: dict[str, list[int]]
    #: For each bin. The last is the deviation from each recording's own mean.
    mean: list[float]
    deviation: list[float]
    deviation_within: list[float]

    @property
    def has_samples(self) -> bool:
        return SAMPLES in self.recipe

    def write(self, folder: Path) -> None:
        write_description(folder, "speech", dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "SpeechInfo":
        try:
            return cls(**read_description(folder, "speech"))
        except TypeError as error:
            raise unusable(folder, "its description is damaged") from error


@dataclass(frozen=True)
class SpeechCorpus:
    folder: Path
    description: SpeechInfo
    #: (frames, bins), the recordings laid end to end
    features: CheckedArray
    starts: Integers
    lengths: Integers
    #: Each recording's number in its listing
    lines: Integers
    labels: Sequences

    @functools.cached_property
    def units(self) -> Units:
        """Data for Whisper has none of its own."""
        return Units.read(self.folder, self.description.unit_kind)

    def features_of(self, index: int) -> NDArray[Any]:
        """Or its samples, from -1 to 1."""
        frames = self.features[self.starts[index] : self.starts[index] + self.lengths[index]]
        return frames.ravel() * np.float32(2**-15) if self.description.has_samples else frames

    @classmethod
    def open(cls, folder: Path, in_memory: bool = False) -> "SpeechCorpus":
        facts = SpeechInfo.read(folder)
        check_files(folder, facts.unit_files)
        each, arrays, kind = (facts.recordings,), Arrays(folder), SAMPLE_TYPE if facts.has_samples else FEATURE_TYPE
        return cls(
            folder,
            facts,
            arrays.by_blocks("source.features", kind, (facts.frames, facts.bins), in_memory),
            arrays.whole("source.starts", START_TYPE, each),
            arrays.whole("source.lengths", LENGTH_TYPE, each),
            arrays.whole("source.lines", LENGTH_TYPE, each),
            Sequences(
                arrays.whole("target.ids", ID_TYPE, (facts.labels, 1), in_memory),
                arrays.whole("target.starts", START_TYPE, each),
                arrays.whole("target.lengths", LENGTH_TYPE, each),
            ),
        )

    def check(self) -> None:
        """All of it now, and not block by block as it is used."""
        self.features.check()


_WARNING_SHARE = 0.05

Dropped = Mapping[str, Sequence[int]]
#: From a count, a reason and the recordings' numbers to a phrase
Describe = Callable[[int, str, Sequence[int]], str]


class FeatureStatistics:
    def __init__(self, bins: int) -> None:
        self._frames = 0
        self._sums = np.zeros((3, bins))

    def add(self, features: Features) -> None:
        values = features.astype(np.float64)
        self._frames += len(values)
        self._sums += values.sum(0), np.square(values).sum(0), values.var(0) * len(values)

    def results(self) -> dict[str, list[float]]:
        mean, square, within = self._sums / max(1, self._frames)
        deviation = np.sqrt(np.maximum(0, square - mean**2))
        return {"mean": mean.tolist(), "deviation": deviation.tolist(), "deviation_within": np.sqrt(within).tolist()}


def describe_dropped(dropped: Dropped, describe: Describe = describe_lines) -> str:
    reasons = [describe(len(lines), reason, lines) for reason, lines in dropped.items() if lines]
    return f"{sum(map(len, dropped.values())):,} dropped" + (": " + " and ".join(reasons) if reasons else "")


def report(
    title: str, facts: SpeechInfo, unusable: Dropped, describe: Describe = describe_lines
) -> tuple[list[str], list[str]]:
    """A summary and warnings. `unusable` are prepared recordings that the model cannot learn from."""
    dropped, kept = {**facts.dropped, **unusable}, facts.recordings - sum(map(len, unusable.values()))
    share = 1 - kept / (kept + sum(map(len, dropped.values())))
    form = f"at {facts.sample_rate} Hz" if facts.sample_rate else f"of stored features, {facts.bins} to a frame"
    summary = [
        f"{title}: {kept:,} recordings kept, {describe_dropped(dropped, describe)}",
        f"  {facts.frames / FRAMES_A_SECOND / 60:,.1f} minutes {form}, {facts.labels:,} labels",
    ]
    warning = f"{title}: {share:.1%} of the recordings are left out: {describe_dropped(dropped, describe)}."
    return summary, [warning] if share > _WARNING_SHARE else []
