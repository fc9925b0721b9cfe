"""A Kaldi data folder as a manifest."""

import dataclasses
import math
import os
import re
from collections.abc import Iterator

from sockeye_like.audio.recording import MOST_CHANNELS, MatrixPlace, Recording, located
from sockeye_like.core.errors import UserError
from sockeye_like.storage.lines import read_entry_lines, split_tokens

_AUDIO, _FEATURES, _SEGMENTS, _TEXT, _LANGUAGES = _TABLES = ("wav.scp", "feats.scp", "segments", "text", "utt2lang")
_RANGE = r"(?:(\d{1,9}):(\d{1,9})|:)"
_MATRIX = re.compile(rf"(.+?)(?::(\d{{1,18}}))?(?:\[{_RANGE}(?:,{_RANGE})?\])?")

#: Each key's line and the rest of that line
_Table = dict[str, tuple[int, str]]


def is_kaldis(path: str) -> bool:
    if os.path.isdir(path):
        return any(os.path.isfile(os.path.join(path, name)) for name in (_AUDIO, _FEATURES))
    return os.path.basename(path) in (_AUDIO, _FEATURES, _SEGMENTS)


def tables_beside(path: str) -> list[str]:
    return [_beside(path, name) for name in _TABLES]


def read_utterances(path: str, encoding: str, needs_text: bool, prefers_features: bool) -> Iterator[Recording]:
    """`path` is the folder, or one of its files."""
    path = _utterance_table(path, prefers_features)
    name, entries = os.path.basename(path), _read_table(path, encoding)
    files = _read_table(_beside(path, _AUDIO), encoding) if name == _SEGMENTS else {}
    texts = _read_table(_beside(path, _TEXT), encoding) if needs_text else {}
    languages = _read_table(_beside(path, _LANGUAGES), encoding) if os.path.isfile(_beside(path, _LANGUAGES)) else {}
    for key, (line, _) in texts.items():
        if key not in entries:
            raise UserError(f"{_beside(path, _TEXT)}, line {line}: {path} has no {key}. Add it, or delete this line.")
    for key, (line, rest) in entries.items():
        try:
            recording = _segment(rest, files, path) if name == _SEGMENTS else _whole(rest, name == _FEATURES, path)
        except ValueError as error:
            raise UserError(f"{path}, line {line}: {error}.") from error
        text = " ".join(split_tokens(texts.get(key, (0, ""))[1]))
        language = languages.get(key, (0, ""))[1]
        yield dataclasses.replace(recording, id=key, text=text, listed_in=path, line=line, language=language)


def _utterance_table(path: str, prefers_features: bool) -> str:
    """The file that gives the utterances their order and their lines. `path` is the folder, or that file."""
    if os.path.isdir(path):
        names = (_FEATURES, _AUDIO) if prefers_features else (_AUDIO, _FEATURES)
        path = next(filter(os.path.isfile, (os.path.join(path, name) for name in names)))
    segments = _beside(path, _SEGMENTS)
    return segments if os.path.basename(path) == _AUDIO and os.path.isfile(segments) else path


def _beside(path: str, name: str) -> str:
    return os.path.join(os.path.dirname(path), name)


def _read_table(path: str, encoding: str) -> _Table:
    table: _Table = {}
    for number, line in enumerate(read_entry_lines(path, encoding), 1):
        if not (fields := line.strip().split(maxsplit=1)):
            continue
        key, rest = fields[0], "".join(fields[1:])
        if key in table:
            raise UserError(f"{path}, line {number}: {key} is on line {table[key][0]} too. Keep one.")
        if path.endswith(".scp") and (rest.endswith("|") or rest.startswith("|")):
            raise UserError(
                f"{path}, line {number}: this is a shell command, which is never run. Run it yourself, and list the "
                f"file that it makes; compressed audio needs no converting. For features, give {_FEATURES} itself."
            )
        table[key] = number, rest
    return table


def _whole(rest: str, is_matrix: bool, table: str) -> Recording:
    if not (match := _MATRIX.fullmatch(rest)):
        raise ValueError("it names no file")
    if not is_matrix:
        return Recording(located(rest, table))
    file, offset, *ends = match.groups()
    rows, columns = (slice(int(first), int(last) + 1) if first else slice(None) for first, last in (ends[:2], ends[2:]))
    return Recording(located(file, table), matrix=MatrixPlace(int(offset or 0), rows, columns))


def _segment(rest: str, files: _Table, table: str) -> Recording:
    try:
        key, first, last, *more = split_tokens(rest)
        start, end, channel = float(first), float(last), int(" ".join(more)) if more else None
    except ValueError:
        start, end, channel = math.nan, math.nan, None
    if not (0 <= start < 1e9 and (start <= end < 1e9 or end == -1) and 0 <= (channel or 0) < MOST_CHANNELS):
        raise ValueError(
            "a segment is an utterance, a recording, a start and a later end in seconds, and perhaps a channel's number"
        )
    if key not in files or not files[key][1]:
        raise ValueError(f"{_AUDIO} names no file for {key}")
    return Recording(located(files[key][1], table), start=start, end=None if end == -1 else end, channel=channel)
