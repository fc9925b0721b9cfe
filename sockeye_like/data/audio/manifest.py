"""Which recordings a manifest lists, and what is said in them."""

import math
import os
from collections.abc import Iterator, Mapping

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.kaldi_folder import is_kaldis, read_utterances, tables_beside, utterance_table
from sockeye_like.data.audio.recording import Recording
from sockeye_like.data.audio.tables import read_rows
from sockeye_like.data.lines import split_tokens

#: Our names first, then NeMo's and Common Voice's
_AUDIO, _TEXT, _START = ("audio", "audio_filepath", "path"), ("text", "sentence"), ("start", "offset")
_COLUMNS = (*_AUDIO, *_TEXT, *_START, "end", "duration", "id")


class Manifest:
    """A table, or a Kaldi data folder. Of a folder that has both, the audio is taken unless it `prefers_features`."""

    def __init__(self, path: str, encoding: str, prefers_features: bool = False) -> None:
        self._is_kaldis, self._encoding = is_kaldis(path), encoding
        #: The file whose lines the recordings have
        self.path = utterance_table(path, prefers_features) if self._is_kaldis else path
        self.files = tables_beside(self.path) if self._is_kaldis else [path]

    def recordings(self, needs_text: bool) -> Iterator[Recording]:
        if self._is_kaldis:
            yield from read_utterances(self.path, self._encoding, needs_text)
            return
        for line, cells in read_rows(self.path, self._encoding, _COLUMNS):
            try:
                yield _recording(cells, os.path.dirname(self.path), line, needs_text)
            except ValueError as error:
                raise UserError(f"{self.path}, line {line}: {error}.") from error


def _recording(cells: Mapping[str, str], folder: str, line: int, needs_text: bool) -> Recording:
    audio, text, start = (next((name for name in names if name in cells), "") for names in (_AUDIO, _TEXT, _START))
    if not audio or (needs_text and not text):
        raise ValueError(f"there is no column {' or '.join(_TEXT if audio else _AUDIO)}")
    if not cells[audio] or "\0" in cells[audio]:
        raise ValueError(f"{audio} names no file")
    begin, end = _seconds(cells, start), _seconds(cells, "end")
    # NeMo gives a rounded duration for whole files too, which only beside an offset marks a segment.
    if begin is not None and end is None and (duration := _seconds(cells, "duration")) is not None:
        end = begin + duration
    if end is not None and end < (begin or 0):
        raise ValueError(f"it ends at {end:g} seconds, before its start at {begin:g}")
    # Common Voice keeps its files in a folder beside the manifest.
    places = [folder, os.path.join(folder, "clips")] if audio == "path" else [folder]
    spellings = dict.fromkeys([os.path.expanduser(cells[audio]), cells[audio].replace("\\", "/")])
    paths = [os.path.join(place, spelling) for place in places for spelling in spellings]
    words = " ".join(split_tokens(cells.get(text, "")))
    return Recording(
        next(filter(os.path.exists, paths), paths[0]), cells.get("id") or cells[audio], words, begin or 0, end, line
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
