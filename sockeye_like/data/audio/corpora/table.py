"""A table of recordings: ours, NeMo's, Common Voice's, or the metadata of a Hugging Face audio folder."""

import logging
import math
import os
from collections.abc import Iterator, Mapping

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.corpora.rows import read_rows
from sockeye_like.data.audio.recording import MOST_CHANNELS, Recording
from sockeye_like.data.lines import split_tokens

logger = logging.getLogger(__name__)

#: Of each, the first that a table has is taken.
_AUDIO = ("audio", "audio_filepath", "path", "file_name")
_TEXT = ("text", "sentence", "transcription", "transcript")
_START = ("start", "offset")
_COLUMNS = (*_AUDIO, *_TEXT, *_START, "end", "duration", "id", "channel")
_CHANNELS = {"": None, "a": 0, "b": 1, "left": 0, "right": 1} | {
    spelling: number for number in range(MOST_CHANNELS) for spelling in (f"{number}", f"{number}.0")
}


def has_transcripts(path: str, encoding: str) -> bool:
    first = next(read_rows(path, encoding, _COLUMNS), None)
    return first is not None and all(any(name in first.cells for name in names) for names in (_AUDIO, _TEXT))


def read_table(path: str, encoding: str, needs_text: bool) -> Iterator[Recording]:
    has_warned = False
    for line, cells, names in read_rows(path, encoding, _COLUMNS):
        for wanted in (_AUDIO, _TEXT) if needs_text else (_AUDIO,):
            if not any(name in cells for name in wanted):
                found = ", ".join(names)
                raise UserError(f"{path}, line {line}: there is no column {' or '.join(wanted)}. It has {found}.")
        # It may as well name the broadcaster.
        if cells.get("channel", "").lower() not in _CHANNELS and not has_warned:
            has_warned = True
            logger.warning("%s, line %d: %r is no audio channel, such as 0 or 1.", path, line, cells["channel"])
        try:
            yield _recording(cells, path, line)
        except ValueError as error:
            raise UserError(f"{path}, line {line}: {error}.") from error


def _recording(cells: Mapping[str, str], table: str, line: int) -> Recording:
    audio, text, start = (next((name for name in names if name in cells), "") for names in (_AUDIO, _TEXT, _START))
    if not cells[audio] or "\0" in cells[audio]:
        raise ValueError(f"{audio} names no file")
    begin, end = _seconds(cells, start), _seconds(cells, "end")
    # NeMo gives a rounded duration for whole files too, which only beside an offset marks a segment.
    if begin is not None and end is None and (duration := _seconds(cells, "duration")) is not None:
        end = begin + duration
    if end is not None and end < (begin or 0):
        raise ValueError(f"it ends at {end:g} seconds, before its start at {begin:g}")
    # Common Voice keeps its files in a folder beside the manifest.
    folder = os.path.dirname(table)
    places = [folder, os.path.join(folder, "clips")] if audio == "path" else [folder]
    spellings = dict.fromkeys([os.path.expanduser(cells[audio]), cells[audio].replace("\\", "/")])
    paths = [os.path.join(place, spelling) for place in places for spelling in spellings]
    return Recording(
        path=next(filter(os.path.exists, paths), paths[0]),
        id=cells.get("id") or cells[audio],
        text=" ".join(split_tokens(cells.get(text, ""))),
        start=begin or 0,
        end=end,
        channel=_CHANNELS.get(cells.get("channel", "").lower()),
        listed_in=table,
        line=line,
    )


def _seconds(cells: Mapping[str, str], name: str) -> float | None:
    if not cells.get(name):
        return None
    try:
        seconds = float(cells[name].replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise ValueError(f"{name} takes seconds, such as 1.5, not {cells[name]!r}")
    return seconds
