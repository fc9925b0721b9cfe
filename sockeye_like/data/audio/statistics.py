"""The statistics of a speech corpus, and their summary."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from sockeye_like.data.audio.filterbank import FRAMES_A_SECOND, Features
from sockeye_like.data.audio.prepared import Description
from sockeye_like.data.lines import describe_lines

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
    title: str, facts: Description, unusable: Dropped, describe: Describe = describe_lines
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
