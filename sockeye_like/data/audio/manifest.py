"""The recordings of one or several manifests, which have all been looked at before any is decoded."""

import collections
import functools
import hashlib
import heapq
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sockeye_like.audio.features import FRAMES_A_SECOND
from sockeye_like.audio.files import measure
from sockeye_like.audio.kaldi_matrices import matrix_shape
from sockeye_like.audio.sound import Recording, Unreadable
from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.corpora import read_manifest
from sockeye_like.storage.lines import LINES_NAMED, describe_lines
from sockeye_like.tokenizers.units import composed

_PROBLEMS_NAMED = 1000
#: A FLAC file that was written through a pipe states no length, and is measured as longer than this.
_UNKNOWN_SECONDS = 10**9


@dataclass(frozen=True)
class Manifest:
    name: str
    recordings: Sequence[Recording]
    #: As the headers tell
    seconds: Sequence[float]
    #: Of audio; for stored features it is None, and they have the next instead
    commonest_rate: int | None
    stored_bins: int | None
    #: Each row's text, length and rate, and the size of its file. Reading all audio would take too long.
    identities: Sequence[bytes]

    @classmethod
    def read(
        cls, paths: Sequence[str], encoding: str, prefers_features: bool = False, channel: int | None = None
    ) -> "Manifest":
        name, recordings = ", ".join(paths), list[Recording]()
        for path in paths:
            if not (own := read_manifest(path, encoding, True, prefers_features, channel)):
                raise UserError(f"{path} lists no recording.")
            recordings += own
        if len({one.matrix is None for one in recordings}) > 1:
            raise UserError(f"{name}: some list audio and some stored features. Give all in one form.")
        seconds, sizes, problems, identities = list[float](), list[int](), [], []
        for one in recordings:
            try:
                length, size = _measured(one)
            except Unreadable as error:
                problems.append((one, error))
                continue
            seconds.append(length)
            sizes.append(size)
            facts = composed(one.text), float(one.start), length, size, os.path.getsize(one.path)
            identities.append(repr(facts).encode())
        refuse_unreadable(name, problems)
        commonest = collections.Counter(sizes).most_common(1)[0][0]
        rate, bins = (None, commonest) if recordings[0].matrix else (commonest, None)
        return cls(name, recordings, seconds, rate, bins, identities)

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(b"".join(self.identities)).hexdigest()
        return f"{len(self.recordings)} recordings with digest {digest[:16]}"

    def held_apart(self, size: int, most_seconds: float) -> tuple["Manifest", "Manifest"]:
        """The rest, and `size` usable recordings. A hash chooses, so that neither order nor folder has a say."""

        def digest(row: int) -> bytes:
            return hashlib.sha256(os.fsencode(Path(self.recordings[row].path).name) + self.identities[row]).digest()

        usable = [
            row
            for row, (one, seconds) in enumerate(zip(self.recordings, self.seconds, strict=True))
            if one.text and (0 < seconds <= most_seconds or seconds > _UNKNOWN_SECONDS)
        ]
        if 2 * size > len(usable):
            raise UserError(f"--validation-size {size} is more than half of the {len(usable):,} usable recordings.")
        held = set(heapq.nsmallest(size, usable, key=digest))
        return self._only([row for row in range(len(self.recordings)) if row not in held]), self._only(sorted(held))

    @functools.cached_property
    def numbered(self) -> dict[int, Recording]:
        """As a prepared corpus knows them: by their lines where those tell them apart, and else by their order."""
        return {one.line if self._has_lines else place: one for place, one in enumerate(self.recordings, 1)}

    @property
    def channels(self) -> dict[str, str]:
        """For the recipe of a prepared corpus. Release 0.1 chose none, so they are no part of the fingerprint."""
        chosen = [one.channel for one in self.recordings]
        return {} if set(chosen) == {None} else {"channels": hashlib.sha256(repr(chosen).encode()).hexdigest()[:16]}

    def describe(self, count: int, reason: str, numbers: Sequence[int]) -> str:
        if self._has_lines:
            return describe_lines(count, reason, numbers)
        names = [self.numbered[number].id for number in numbers[:LINES_NAMED]]
        return f"{count:,} {reason} ({', '.join(names)}{', ...' if count > LINES_NAMED else ''})"

    def _only(self, rows: Sequence[int]) -> "Manifest":
        return replace(
            self,
            recordings=[self.recordings[row] for row in rows],
            seconds=[self.seconds[row] for row in rows],
            identities=[self.identities[row] for row in rows],
        )

    @functools.cached_property
    def _has_lines(self) -> bool:
        lists, lines = {one.listed_in for one in self.recordings}, {one.line for one in self.recordings} - {0}
        return len(lists) == 1 and len(lines) == len(self.recordings)


def _measured(recording: Recording) -> tuple[float, int]:
    """Its seconds, and its sample rate or the size of its stored frames."""
    if recording.matrix:
        frames, bins = matrix_shape(recording)
        return frames / FRAMES_A_SECOND, bins
    return measure(recording)


def refuse_unreadable(name: str, problems: Sequence[tuple[Recording, Unreadable]]) -> None:
    if problems:
        lines = "".join(f"\n  {one.place}{error}" for one, error in problems[:_PROBLEMS_NAMED])
        more = f"\n  and {len(problems) - _PROBLEMS_NAMED:,} more" if len(problems) > _PROBLEMS_NAMED else ""
        raise UserError(
            f"{name}: {len(problems):,} of its recordings cannot be read:{lines}{more}\n"
            "Fix or delete them. Paths start from the manifest's folder."
        )
