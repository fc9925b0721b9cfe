"""The recordings of one or several manifests. Every header is checked before any audio is decoded."""

import collections
import functools
import hashlib
import heapq
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from sockeye_like.audio.features import FRAMES_A_SECOND
from sockeye_like.audio.files import measure, open_recording
from sockeye_like.audio.kaldi_matrices import matrix_shape
from sockeye_like.audio.recording import Recording, Unreadable
from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.corpora import read_manifest
from sockeye_like.data.audio.corpora.cues import cut_at_cues, read_cues, subtitles_beside
from sockeye_like.data.audio.languages import Group, for_each_corpus, told
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.storage.lines import LINES_NAMED, describe_lines
from sockeye_like.tokenizers.units import composed

_PROBLEMS_NAMED = 1000
#: A FLAC file that was written through a pipe states no length, and is measured as longer than this.
_UNKNOWN_SECONDS = 10**9
#: Whisper hears no more at once.
_LONGEST_UNCUT = 30


@dataclass(frozen=True)
class Manifest:
    name: str
    recordings: Sequence[Recording]
    #: Each recording's length, as its header states it
    seconds: Sequence[float]
    #: Audio has only the rate, and stored features have only the number of bins.
    commonest_rate: int | None
    stored_bins: int | None
    #: Each row's text, length and rate, and the size of its file. Reading all audio would take too long.
    identities: Sequence[bytes]
    #: Sorted, and for each recording the number of its own
    groups: Sequence[Group]
    group_numbers: Sequence[int]
    #: The language that the texts translate into
    target_lang: str | None

    @classmethod
    def read(cls, paths: Sequence[str], options: RecordingOptions, prefers_features: bool = False) -> "Manifest":
        name, rows, problems = ", ".join(paths), list[_Row](), list[tuple[Recording, Unreadable]]()
        sources, target = for_each_corpus(options.source_lang, len(paths)), next(iter(options.target_lang), None)
        for corpus, (path, source) in enumerate(zip(paths, sources, strict=True)):
            listed = read_manifest(path, options.encoding, True, prefers_features, options.channel, (source, target))
            if not listed:
                raise UserError(f"{path} lists no recording.")
            for recording in listed:
                try:
                    rows += _rows_of(recording, corpus, options, target or recording.language or source)
                except Unreadable as error:
                    problems.append((recording, error))
        refuse_unreadable(name, problems)
        recordings, seconds, sizes, groups = (list[Any](column) for column in zip(*rows, strict=True))
        if len({recording.matrix is None for recording in recordings}) > 1:
            raise UserError(f"{name}: some list audio and some stored features. Give all in one form.")
        commonest = collections.Counter(sizes).most_common(1)[0][0]
        rate, bins = (None, commonest) if recordings[0].matrix else (commonest, None)
        numbers = {group: number for number, group in enumerate(sorted(set(groups)))}
        languages = told(list(numbers), options.source_lang), [numbers[group] for group in groups], target
        return cls(name, recordings, seconds, rate, bins, [row.identity for row in rows], *languages)

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(b"".join(self.identities)).hexdigest()
        return f"{len(self.recordings)} recordings with digest {digest[:16]}"

    def held_apart(self, size: int, most_seconds: float) -> tuple["Manifest", "Manifest"]:
        """Splits into the rest and `size` usable recordings, by a hash that ignores their order and folder."""

        def digest(row: int) -> bytes:
            return hashlib.sha256(os.fsencode(Path(self.recordings[row].path).name) + self.identities[row]).digest()

        usable = [
            row
            for row, (recording, seconds) in enumerate(zip(self.recordings, self.seconds, strict=True))
            if recording.text and (0 < seconds <= most_seconds or seconds > _UNKNOWN_SECONDS)
        ]
        if 2 * size > len(usable):
            raise UserError(f"--validation-size {size} is more than half of the {len(usable):,} usable recordings.")
        held = set(heapq.nsmallest(size, usable, key=digest))
        return self._only([row for row in range(len(self.recordings)) if row not in held]), self._only(sorted(held))

    @functools.cached_property
    def numbered(self) -> dict[int, Recording]:
        """The recordings by their numbers in a prepared corpus: their lines if those differ, else their order."""
        return {
            recording.line if self._has_lines else place: recording
            for place, recording in enumerate(self.recordings, 1)
        }

    def groups_of(self, numbers: Sequence[int]) -> list[int]:
        """Takes the numbers of recordings, and gives those of their groups."""
        groups = dict(zip(self.numbered, self.group_numbers, strict=True))
        return [groups[number] for number in numbers]

    @property
    def channels(self) -> str | None:
        """A digest of the channels that the recordings name, or None if they all leave it open."""
        chosen = [recording.channel for recording in self.recordings]
        return None if set(chosen) == {None} else hashlib.sha256(repr(chosen).encode()).hexdigest()[:16]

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
            group_numbers=[self.group_numbers[row] for row in rows],
        )

    @functools.cached_property
    def _has_lines(self) -> bool:
        manifests = {recording.listed_in for recording in self.recordings}
        lines = {recording.line for recording in self.recordings} - {0}
        return len(manifests) == 1 and len(lines) == len(self.recordings)


def refuse_unreadable(name: str, problems: Sequence[tuple[Recording, Unreadable]]) -> None:
    if problems:
        lines = "".join(f"\n  {recording.place}{error}" for recording, error in problems[:_PROBLEMS_NAMED])
        more = f"\n  and {len(problems) - _PROBLEMS_NAMED:,} more" if len(problems) > _PROBLEMS_NAMED else ""
        raise UserError(
            f"{name}: {len(problems):,} of its recordings cannot be read:{lines}{more}\n"
            "Fix or delete them. Paths start from the manifest's folder."
        )


class _Row(NamedTuple):
    recording: Recording
    seconds: float
    #: The sample rate, or the size of a stored frame
    size: int
    group: Group

    @property
    def identity(self) -> bytes:
        text, start, path = composed(self.recording.text), float(self.recording.start), self.recording.path
        return repr((text, start, self.seconds, self.size, os.path.getsize(path))).encode()


def _rows_of(recording: Recording, corpus: int, options: RecordingOptions, language: str) -> list[_Row]:
    """A long recording is cut at the cues of any subtitles in that `language`."""
    whole = _Row(recording, *_measured(recording), Group(corpus, recording.language))
    is_file = not (recording.start or recording.end is not None or recording.matrix)
    is_long = whole.seconds > min(options.max_duration, _LONGEST_UNCUT)
    if is_file and is_long and (subtitles := subtitles_beside(recording.path, language)):
        cues, seconds = read_cues(subtitles, options.encoding), whole.seconds
        if cues and cues[-1].start >= seconds:
            # MP3 files that were joined, or have a variable bitrate, may state too short a length.
            with open_recording(recording) as sound:
                seconds = sum(map(len, sound.blocks)) / sound.rate
        parts = cut_at_cues(recording, seconds, cues, subtitles, options.max_duration)
        return [whole._replace(recording=part, seconds=(part.end or 0) - part.start) for part in parts] or [whole]
    return [whole]


def _measured(recording: Recording) -> tuple[float, int]:
    """A recording's seconds, and its sample rate or the size of its stored frames."""
    if recording.matrix:
        frames, bins = matrix_shape(recording)
        return frames / FRAMES_A_SECOND, bins
    return measure(recording)
