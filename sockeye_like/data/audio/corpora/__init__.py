"""One small reader for each layout of a speech corpus. All give the same recordings."""

import dataclasses
import os

from sockeye_like.audio.recording import Recording
from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction, plain_code
from sockeye_like.data.audio.corpora import folders, kaldi, tables


def read_manifest(
    path: str,
    encoding: str,
    needs_text: bool,
    prefers_features: bool = False,
    channel: int | None = None,
    direction: Direction = (None, None),
) -> list[Recording]:
    """Reads a file or a folder in any layout. `channel` is for the recordings that name none.

    With a target language, a recording's text is its translation, where the corpus has both.
    """
    source, target = direction
    if kaldi.is_kaldis(path):
        recordings = kaldi.read_utterances(path, encoding, needs_text, prefers_features)
    elif os.path.isdir(path):
        recordings = folders.read_folder(path, encoding, needs_text, target or source)
    else:
        recordings = tables.read_recordings(path, encoding, needs_text)
    listed = [_translated(row, source, target) for row in recordings] if target else list(recordings)
    if needs_text and not any(row.text for row in listed) and any(row.translation for row in listed):
        raise UserError(f"{path} has only translations. Give their language as --target-lang.")
    if channel is None:
        return listed
    return [dataclasses.replace(row, channel=channel) if row.channel is None else row for row in listed]


def _translated(row: Recording, source: str | None, target: str) -> Recording:
    is_spoken_in_it = plain_code(row.language or source or "") == plain_code(target)
    if row.translation is None or (is_spoken_in_it and row.text):
        return row
    return dataclasses.replace(row, text=row.translation)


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
