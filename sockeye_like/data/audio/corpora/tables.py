"""Which columns of a table describe a recording: in our manifests, NeMo's, Common Voice's and Hugging Face's."""

import contextlib
import functools
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sockeye_like.audio.recording import MOST_CHANNELS, Recording
from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.corpora.lhotse import has_cuts, read_cuts
from sockeye_like.data.tables.formats import read_table, report
from sockeye_like.data.tables.headings import words_of
from sockeye_like.data.tables.table import Header, Number, Table, quoted
from sockeye_like.process.pipes import copies_of_pipes
from sockeye_like.storage.lines import split_tokens
from sockeye_like.storage.outputs import MEDIA_ENDINGS

logger = logging.getLogger(__name__)

#: For each role, its usual names. The first that a table has is taken.
_NAMES = {
    "audio": ("audio", "audio_filepath", "path", "file_name"),
    "text": ("text", "sentence", "transcription", "transcript"),
    "start": ("start", "offset"),
    "end": ("end",),
    "duration": ("duration",),
    "id": ("id",),
    "channel": ("channel",),
    "language": ("language", "lang", "locale", "source_lang", "src_lang"),
    "translation": ("translation", "tgt_text"),
}
#: Without any of those: the words that tell a role, and those that may stand beside them
_BESIDE_A_TIME = (
    "time timestamp at in s sec secs second seconds ms msec millisecond milliseconds segment seg clip audio"
)
_WORDS = {
    "audio": ("audio wav file filename filepath path recording clip", "name"),
    "text": ("text sentence transcription transcript", ""),
    "start": ("start starttime begin beginning onset offset from tmin", _BESIDE_A_TIME),
    "end": ("end endtime stop finish to until tmax", _BESIDE_A_TIME),
    "duration": ("duration dur", _BESIDE_A_TIME),
    "channel": ("channel chan ch", "audio id index number no"),
}
#: For each role, what marks a column that may be meant for it, such as start_frame
_LIKE_A_TIME = "time timecode timestamp t tc span interval range"
_LIKE = {
    "start": f"{_WORDS['start'][0]} starts started {_LIKE_A_TIME}",
    "end": f"{_WORDS['end'][0]} ends ended out offset",
    "duration": "duration dur length len",
}
_CLOCK = re.compile(r"(?:(\d{1,5}):)?(\d{1,5}):([0-5]\d(?:[.,]\d+)?)")
_TIME_OR_SPAN = re.compile(r"[\[(]?\d{1,9}([.,:;]\d+){0,9}( ?m?s)?( ?[-–,] ?\d{1,9}([.,:]\d+){0,9})?[\])]?")
_CHANNELS = {"": None, "a": 0, "b": 1, "left": 0, "right": 1} | {
    spelling: number for number in range(MOST_CHANNELS) for spelling in (f"{number}", f"{number}.0")
}


@dataclass(frozen=True)
class _Roles:
    #: The places of the columns that fit each role best
    places: Mapping[str, Sequence[int]]
    #: The places of columns that look like a segment's times, and are not understood
    doubtful: Sequence[int]


class _RecordingColumns:
    may_vary = True

    def rate_header(self, cells: Sequence[str]) -> Header:
        roles = _roles(tuple(cells)).places
        if "audio" in roles and len(roles) > 1:
            return Header.CERTAIN
        return Header.LIKELY if roles else Header.NO

    def choose(self, table: Table, names: Sequence[str], is_ordered: bool = False) -> list[int]:
        roles = _roles(tuple(names))
        if "audio" not in roles.places:
            raise table.bad_columns(names, f"but no column {' or '.join(_NAMES['audio'])}.")
        return sorted({*roles.doubtful, *(place for places in roles.places.values() for place in places)})

    def choose_without_header(self, table: Table, rows: Sequence[Sequence[str]], width: int) -> list[int]:
        raise UserError(
            f"{table.name}: the first line must name the columns, such as audio and text. It has {quoted(rows[0])}."
        )

    def looks_wanted(self, name: str, chosen: Sequence[str]) -> bool:
        words = set(words_of(name))
        telling = {word for role in ("audio", "text", "channel") for word in _WORDS[role][0].split()}
        return bool(words & {*telling, "start", "end", "stop"}) and not words & {"id", "domain", "size"}


def has_transcripts(path: str, encoding: str) -> bool:
    if has_cuts(table := Table(path, encoding, _RecordingColumns())):
        return True
    return next(read_table(table), None) is not None and _has_text(_roles(tuple(table.names)))


def read_recordings(path: str, encoding: str, needs_text: bool) -> Iterator[Recording]:
    if path.lower().endswith(MEDIA_ENDINGS):
        raise UserError(f"{path} is no manifest. Audio files are given without --input, and in Python as a list.")
    has_warned = False
    with copies_of_pipes([path]) as copies:
        table = Table(path, encoding, _RecordingColumns(), copies.get(path))
        if has_cuts(table):
            yield from read_cuts(table)
            return
        for line, row in read_table(table):
            cells = _by_role(table, line, row, needs_text)
            # A column of this name may also hold the broadcaster.
            if (channel := cells.get("channel", ("", ""))[1]).strip().lower() not in _CHANNELS and not has_warned:
                has_warned = True
                logger.warning("%s: %r is no audio channel, such as 0 or 1.", table.place(line), channel)
            try:
                yield _recording(cells, path, line)
            except ValueError as error:
                raise table.bad_row(line, f"{error}.") from error
    report(table)


@functools.lru_cache(256)
def _roles(names: tuple[str, ...]) -> _Roles:
    # A file such as audio.wav is no name of a column.
    spellings = [[] if len(name) > 60 or name.lower().endswith(MEDIA_ENDINGS) else words_of(name) for name in names]
    places = {}
    for role, usual in _NAMES.items():
        telling, beside = (set(words.split()) for words in _WORDS.get(role, ("", "")))
        choices = [[place for place, name in enumerate(names) if name.strip().lower() == wanted] for wanted in usual]
        fitting = [place for place, words in enumerate(spellings) if set() < set(words) - beside <= telling]
        if best := next(filter(None, choices), fitting):
            places[role] = best
    # Beside an onset, as annotation tools have it, an offset is the end.
    if ["onset"] in spellings and ["offset"] in spellings and "end" not in places:
        places |= {"start": [spellings.index(["onset"])], "end": [spellings.index(["offset"])]}
    lacking = [] if "start" in places else ["start"]
    if "end" not in places and not {"start", "duration"} <= set(places):
        lacking += ["end", "duration"] if "start" in places else ["end"]
    marks = {word for role in lacking for word in _LIKE[role].split()}
    taken = {place for chosen in places.values() for place in chosen}
    doubtful = [place for place, words in enumerate(spellings) if place not in taken and marks.intersection(words)]
    return _Roles(places, doubtful)


def _has_text(roles: _Roles) -> bool:
    return not {"text", "translation"}.isdisjoint(roles.places)


def _by_role(table: Table, line: int, row: Sequence[str], needs_text: bool) -> dict[str, tuple[str, str]]:
    """The name and the cell for each role that the row has."""
    roles, names = _roles(tuple(table.names)), table.names
    if needs_text and not _has_text(roles):
        raise table.bad_columns([*names, *table.unread], f"but no column {' or '.join(_NAMES['text'])}.")
    for place in roles.doubtful:
        # A date or a word there is no place in a recording.
        if _TIME_OR_SPAN.fullmatch(row[place].strip()):
            raise table.bad_columns(
                [*names, *table.unread],
                f"and {names[place]!r} looks like a segment's time, but is not understood. Give start and end in "
                "seconds, or else rename it.",
            )
    for role, places in roles.places.items():
        if len(places) > 1 and (role != "text" or needs_text):
            raise table.bad_row(line, f"the {role} stands twice, as {quoted([names[at] for at in places])}. Keep one.")
    return {role: (names[places[0]], row[places[0]]) for role, places in roles.places.items()}


def _recording(cells: Mapping[str, tuple[str, str]], table: str, line: int) -> Recording:
    audio, text, name, channel = (cells.get(role, ("", ""))[1].strip() for role in ("audio", "text", "id", "channel"))
    column = cells["audio"][0]
    if not audio:
        raise ValueError(f"{column} names no file")
    begin, end = (_seconds(*cells.get(role, ("", ""))) for role in ("start", "end"))
    # NeMo gives a rounded duration for whole files too, which only beside an offset marks a segment.
    if begin is not None and end is None and (duration := _seconds(*cells.get("duration", ("", "")))) is not None:
        end = begin + duration
    if end is not None and end < (begin or 0):
        raise ValueError(f"it ends at {end:g} seconds, before its start at {begin:g}")
    # Common Voice keeps its files in a folder beside the manifest.
    folder = os.path.dirname(table)
    places = [folder, os.path.join(folder, "clips")] if column.lower() == "path" else [folder]
    spellings = dict.fromkeys([os.path.expanduser(audio), audio.replace("\\", "/")])
    paths = [os.path.join(place, spelling) for place in places for spelling in spellings]
    return Recording(
        path=next(filter(os.path.exists, paths), paths[0]),
        id=name or audio,
        text=" ".join(split_tokens(text)),
        start=begin or 0,
        end=end,
        channel=_CHANNELS.get(channel.lower()),
        listed_in=table,
        line=line,
        language=cells.get("language", ("", ""))[1].strip(),
        translation=" ".join(split_tokens(cells["translation"][1])) if "translation" in cells else None,
    )


def _seconds(name: str, cell: str) -> float | None:
    seconds, is_in_milliseconds = math.nan, _is_in_milliseconds(name)
    if isinstance(cell, Number):
        seconds = float(cell.value)
    elif not cell.strip():
        return None
    elif clock := _CLOCK.fullmatch(cell.strip()):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    else:
        with contextlib.suppress(ValueError):
            # In milliseconds, a comma may as well mark the thousands.
            seconds = float(cell if is_in_milliseconds else cell.replace(",", "."))
    if not 0 <= seconds < 1e9:
        unit = "milliseconds, such as 1500" if is_in_milliseconds else "seconds, such as 1.5 or 0:01.5"
        raise ValueError(f"{name} takes {unit}, not {str(cell)!r}")
    return seconds / 1000 if is_in_milliseconds else seconds


@functools.lru_cache(256)
def _is_in_milliseconds(name: str) -> bool:
    return not {"ms", "msec", "millisecond", "milliseconds"}.isdisjoint(words_of(name))
