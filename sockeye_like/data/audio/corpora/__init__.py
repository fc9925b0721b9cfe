"""One small reader for each layout of a speech corpus. All give the same recordings."""

import dataclasses
import os

from sockeye_like.audio.recording import Recording
from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.corpora import folders, kaldi, tables


def read_manifest(
    path: str, encoding: str, needs_text: bool, prefers_features: bool = False, channel: int | None = None
) -> list[Recording]:
    """Reads a file or a folder in any layout. `channel` is for the recordings that name none."""
    if kaldi.is_kaldis(path):
        recordings = kaldi.read_utterances(path, encoding, needs_text, prefers_features)
    elif os.path.isdir(path):
        recordings = folders.read_folder(path, encoding, needs_text)
    else:
        recordings = tables.read_recordings(path, encoding, needs_text)
    if channel is None:
        return list(recordings)
    return [dataclasses.replace(row, channel=channel) if row.channel is None else row for row in recordings]


def is_manifest(path: str, encoding: str) -> bool:
    """Whether a path lists recordings and is not plain text, whatever its name."""
    if os.path.isdir(path) or path.endswith(".scp"):
        return True
    try:
        return os.path.isfile(path) and tables.has_transcripts(path, encoding)
    except UserError:
        return False


def files_of(recordings: list[Recording]) -> list[str]:
    """All files that the recordings are read from, which no output may replace."""
    manifests = {recording.listed_in for recording in recordings}
    beside = {path for manifest in filter(kaldi.is_kaldis, manifests) for path in kaldi.tables_beside(manifest)}
    return list(filter(os.path.isfile, {recording.path for recording in recordings} | manifests | beside))
