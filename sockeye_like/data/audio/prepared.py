"""A prepared speech corpus: features and labels in flat arrays, the units' files, and ``data.json``, written last.

A pretrained model computes features itself, so in a corpus for such a model each frame is 10 ms of 16-bit samples.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sockeye_like.audio.features import FRAMES_A_SECOND
from sockeye_like.data.audio.languages import Group
from sockeye_like.data.corpus import CheckedArray, Integers, Sequences
from sockeye_like.data.prepared_folder import (
    LENGTH_TYPE,
    START_TYPE,
    Arrays,
    check_files,
    read_info,
    unusable,
    write_info,
)
from sockeye_like.storage.lines import describe_lines
from sockeye_like.tokenizers.units import Units

FEATURE_TYPE, SAMPLE_TYPE, ID_TYPE = "<f2", "<i2", "<i4"
#: The key of a recipe that tells whether samples are stored in place of features
SAMPLES = "samples"
_WARNING_SHARE = 0.05

Dropped = Mapping[str, Sequence[int]]
#: From a count, a reason and the recordings' numbers to a phrase
Describe = Callable[[int, str, Sequence[int]], str]


@dataclass(frozen=True)
class SpeechInfo:
    #: The fingerprint of the manifest
    manifest: str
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
    #: As in a `Manifest`
    groups: list[Group]
    target_lang: str | None

    @property
    def has_samples(self) -> bool:
        return bool(self.recipe[SAMPLES])

    def write(self, folder: Path) -> None:
        write_info(folder, "speech", dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "SpeechInfo":
        try:
            content = read_info(folder, "speech")
            return cls(groups=[Group(*group) for group in content.pop("groups")], **content)
        except (TypeError, KeyError, AttributeError) as error:
            raise unusable(folder, "data.json is damaged") from error


@dataclass(frozen=True)
class SpeechCorpus:
    folder: Path
    info: SpeechInfo
    #: (frames, bins), the recordings laid end to end
    features: CheckedArray
    starts: Integers
    lengths: Integers
    #: Each recording's number in its manifest
    lines: Integers
    labels: Sequences
    #: With the languages as the run's model names them, and each recording's place among them
    groups: Sequence[Group]
    group_numbers: Integers

    @property
    def languages(self) -> list[str]:
        return list(dict.fromkeys(language for _, language in self.groups if language))

    def language_of(self, index: int) -> str:
        return self.groups[int(self.group_numbers[index])].language

    @functools.cached_property
    def units(self) -> Units:
        """Data that was prepared for Whisper has no units to read."""
        return Units.read(self.folder, self.info.unit_kind)

    def features_of(self, index: int) -> NDArray[Any]:
        """One recording's features or, in a corpus of samples, its samples from -1 to 1."""
        frames = self.features[self.starts[index] : self.starts[index] + self.lengths[index]]
        return frames.ravel() * np.float32(2**-15) if self.info.has_samples else frames

    @classmethod
    def open(cls, folder: Path, in_memory: bool = False) -> "SpeechCorpus":
        info = SpeechInfo.read(folder)
        check_files(folder, info.unit_files)
        each, arrays, kind = (info.recordings,), Arrays(folder), SAMPLE_TYPE if info.has_samples else FEATURE_TYPE
        return cls(
            folder,
            info,
            arrays.by_blocks("source.features", kind, (info.frames, info.bins), in_memory),
            arrays.whole("source.starts", START_TYPE, each),
            arrays.whole("source.lengths", LENGTH_TYPE, each),
            arrays.whole("source.lines", LENGTH_TYPE, each),
            Sequences(
                arrays.whole("target.ids", ID_TYPE, (info.labels, 1), in_memory),
                arrays.whole("target.starts", START_TYPE, each),
                arrays.whole("target.lengths", LENGTH_TYPE, each),
            ),
            info.groups,
            arrays.whole("source.groups", LENGTH_TYPE, each) if len(info.groups) > 1 else np.zeros(each, LENGTH_TYPE),
        )

    def check(self) -> None:
        """Verifies all features now, where otherwise each block is verified on its first use."""
        self.features.check()


def describe_dropped(dropped: Dropped, describe: Describe = describe_lines) -> str:
    reasons = [describe(len(lines), reason, lines) for reason, lines in dropped.items() if lines]
    return f"{sum(map(len, dropped.values())):,} dropped" + (": " + " and ".join(reasons) if reasons else "")


def report(
    title: str, info: SpeechInfo, left_out: Dropped, describe: Describe = describe_lines
) -> tuple[list[str], list[str]]:
    """Returns a summary and warnings. `left_out` are prepared recordings that the model cannot learn from."""
    dropped, kept = {**info.dropped, **left_out}, info.recordings - sum(map(len, left_out.values()))
    share = 1 - kept / (kept + sum(map(len, dropped.values())))
    form = f"at {info.sample_rate} Hz" if info.sample_rate else f"of stored features, {info.bins} to a frame"
    summary = [
        f"{title}: {kept:,} recordings kept, {describe_dropped(dropped, describe)}",
        f"  {info.frames / FRAMES_A_SECOND / 60:,.1f} minutes {form}, {info.labels:,} labels",
    ]
    warning = f"{title}: {share:.1%} of the recordings are left out: {describe_dropped(dropped, describe)}."
    return summary, [warning] if share > _WARNING_SHARE else []
