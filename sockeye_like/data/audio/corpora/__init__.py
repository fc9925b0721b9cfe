"""One small reader for each layout of a speech corpus. All give the same recordings."""

import dataclasses
import os
from collections.abc import Iterator

from sockeye_like.audio.sound import Recording
from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.corpora import folders, kaldi, lhotse, table


def read_manifest(
    path: str, encoding: str, needs_text: bool, prefers_features: bool = False, channel: int | None = None
) -> list[Recording]:
    """`path` is a file or a folder. `channel` is for the recordings that name none."""
    recordings = _recordings(path, encoding, needs_text, prefers_features)
    if channel is None:
        return list(recordings)
    return [dataclasses.replace(one, channel=channel) if one.channel is None else one for one in recordings]


def is_manifest(path: str, encoding: str) -> bool:
    """As opposed to plain lines of text, whatever its name."""
    if os.path.isdir(path) or path.endswith(".scp"):
        return True
    try:
        return os.path.isfile(path) and (lhotse.has_cuts(path, encoding) or table.has_transcripts(path, encoding))
    except UserError:
        return False


def files_of(recordings: list[Recording]) -> list[str]:
    """All that they are read from, which no output may replace."""
    lists = {one.listed_in for one in recordings}
    tables = {path for one in lists if kaldi.is_kaldis(one) for path in kaldi.tables_beside(one)}
    return list(filter(os.path.isfile, {one.path for one in recordings} | lists | tables))


def _recordings(path: str, encoding: str, needs_text: bool, prefers_features: bool) -> Iterator[Recording]:
    if kaldi.is_kaldis(path):
        return kaldi.read_utterances(kaldi.utterance_table(path, prefers_features), encoding, needs_text)
    if os.path.isdir(path):
        return folders.read_folder(path, encoding, needs_text)
    if lhotse.has_cuts(path, encoding):
        return lhotse.read_cuts(path, encoding)
    return table.read_recordings(path, encoding, needs_text)
