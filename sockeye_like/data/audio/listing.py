"""A manifest whose recordings have all been looked at, before any is decoded."""

import collections
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.filterbank import FRAMES_A_SECOND
from sockeye_like.data.audio.kaldi_matrices import matrix_shape
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.recording import Recording, Unreadable
from sockeye_like.data.audio.sound import open_recording
from sockeye_like.data.audio.units import composed

_PROBLEMS_NAMED = 1000


@dataclass(frozen=True)
class Listing:
    path: str
    recordings: Sequence[Recording]
    seconds: Sequence[float]
    #: Of audio; for stored features it is None, and they have the next instead
    commonest_rate: int | None
    stored_bins: int | None
    #: Of each row's text, length and rate, and of the size of its file. Reading all audio would take too long.
    fingerprint: str

    @classmethod
    def read(cls, path: str, encoding: str, prefers_features: bool = False) -> "Listing":
        manifest = Manifest(path, encoding, prefers_features)
        recordings = list(manifest.recordings(needs_text=True))
        if not recordings:
            raise UserError(f"{manifest.path} lists no recording.")
        seconds, sizes, problems, digest = list[float](), list[int](), [], hashlib.sha256()
        for one in recordings:
            try:
                length, size = _measured(one)
            except Unreadable as error:
                problems.append((one.line, error))
                continue
            seconds.append(length)
            sizes.append(size)
            facts = composed(one.text), float(one.start), length, size, os.path.getsize(one.path)
            digest.update(repr(facts).encode())
        refuse_unreadable(manifest.path, problems)
        fingerprint = f"{len(recordings)} recordings with digest {digest.hexdigest()[:16]}"
        commonest = collections.Counter(sizes).most_common(1)[0][0]
        rate, bins = (None, commonest) if recordings[0].matrix else (commonest, None)
        return cls(manifest.path, recordings, seconds, rate, bins, fingerprint)


def _measured(recording: Recording) -> tuple[float, int]:
    """Its seconds, and its sample rate or the size of its stored frames."""
    if recording.matrix:
        frames, bins = matrix_shape(recording)
        return frames / FRAMES_A_SECOND, bins
    with open_recording(recording) as sound:
        return sound.seconds, sound.rate


def refuse_unreadable(path: str, problems: Sequence[tuple[int, Unreadable]]) -> None:
    if problems:
        lines = "".join(f"\n  line {line}: {error}" for line, error in problems[:_PROBLEMS_NAMED])
        more = f"\n  and {len(problems) - _PROBLEMS_NAMED:,} more" if len(problems) > _PROBLEMS_NAMED else ""
        raise UserError(
            f"{path}: {len(problems):,} of its recordings cannot be read:{lines}{more}\n"
            "Fix or delete these rows. Paths start from the manifest's folder."
        )
