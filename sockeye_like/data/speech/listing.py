"""A manifest whose recordings have all been looked at, before any is decoded."""

import collections
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

from sockeye_like.data.speech.audio import Unreadable, open_recording
from sockeye_like.data.speech.manifest import Recording, read_manifest
from sockeye_like.data.speech.units import composed
from sockeye_like.errors import UserError

_FAULTS_NAMED = 1000


@dataclass(frozen=True)
class Listing:
    path: str
    recordings: Sequence[Recording]
    seconds: Sequence[float]
    commonest_rate: int
    #: Of each row's text, length and rate, and of the size of its file. Reading all audio would take too long.
    fingerprint: str

    @classmethod
    def read(cls, path: str, encoding: str) -> "Listing":
        recordings = list(read_manifest(path, encoding, needs_text=True))
        if not recordings:
            raise UserError(f"{path} lists no recording.")
        seconds, faults, rates, digest = [], [], collections.Counter[int](), hashlib.sha256()
        for one in recordings:
            try:
                with open_recording(one) as sound:
                    seconds.append(sound.seconds)
            except Unreadable as error:
                faults.append((one.line, error))
                continue
            rates[sound.rate] += 1
            facts = composed(one.text), float(one.start), sound.seconds, sound.rate, os.path.getsize(one.path)
            digest.update(repr(facts).encode())
        refuse_unreadable(path, faults)
        fingerprint = f"{len(recordings)} recordings with digest {digest.hexdigest()[:16]}"
        return cls(path, recordings, seconds, rates.most_common(1)[0][0], fingerprint)


def refuse_unreadable(path: str, faults: Sequence[tuple[int, Unreadable]]) -> None:
    if faults:
        lines = "".join(f"\n  line {line}: {error}" for line, error in faults[:_FAULTS_NAMED])
        more = f"\n  and {len(faults) - _FAULTS_NAMED:,} more" * (len(faults) > _FAULTS_NAMED)
        raise UserError(
            f"{path}: {len(faults):,} of its recordings cannot be read:{lines}{more}\n"
            "Mend or delete these rows. Paths start from the manifest's folder."
        )
