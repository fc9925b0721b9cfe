"""lhotse's cuts. Each supervision is one recording."""

import os
from collections.abc import Iterator
from typing import Any

from sockeye_like.audio.recording import Recording, located
from sockeye_like.data.tables.formats import JSON_LINES, format_by_ending
from sockeye_like.data.tables.records import json_objects
from sockeye_like.data.tables.table import Table
from sockeye_like.storage.lines import split_tokens


def has_cuts(table: Table) -> bool:
    """Whether the file begins with a cut. A pipe can be read only once, so it never counts as cuts."""
    if format_by_ending(table.path) is not JSON_LINES or not os.path.isfile(table.path):
        return False
    _, first = next(json_objects(table), (0, dict[str, Any]()))
    return "supervisions" in first or str(first.get("type")).endswith("Cut")


def read_cuts(table: Table) -> Iterator[Recording]:
    for line, cut in json_objects(table):
        try:
            yield from _recordings(cut, table.path, line)
        except _Unsupported as error:
            raise table.bad_row(line, f"{error}. Write plain audio with cuts.save_audios().") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise table.bad_row(line, f"this is not one of lhotse's cuts ({error!r}).") from error


class _Unsupported(Exception):
    pass


def _recordings(cut: Any, path: str, line: int) -> Iterator[Recording]:
    if "recording" not in cut or any(step["name"] != "Resample" for step in cut["recording"].get("transforms") or ()):
        raise _Unsupported("this cut is mixed, padded or perturbed, or has only features")
    for part in cut.get("supervisions") or [{"id": cut["id"], "start": 0, "duration": cut["duration"]}]:
        channels = part.get("channel", cut["channel"])
        channels = channels if isinstance(channels, list) else [channels]
        sources = [source for source in cut["recording"]["sources"] if set(channels) <= set(source["channels"])]
        if not sources or 1 < len(channels) < len(sources[0]["channels"]):
            raise _Unsupported("its channels are neither one nor all of one file")
        if sources[0]["type"] != "file":
            raise _Unsupported(f"its audio is a {sources[0]['type']}, which is never run or fetched")
        start, duration = float(cut["start"]) + float(part["start"]), float(part["duration"])
        if not (-1e-3 < start < 1e9 and 0 <= duration < 1e9):
            raise ValueError("a time is out of range")
        name, text = str(part["id"]), " ".join(split_tokens(part.get("text") or ""))
        # JSON can spell half of a surrogate pair, which no output can take.
        (name + text + sources[0]["source"]).encode()
        if not sources[0]["source"] or "\0" in sources[0]["source"]:
            raise ValueError("its source names no file")
        channel = sources[0]["channels"].index(channels[0]) if len(channels) < len(sources[0]["channels"]) else None
        file = located(sources[0]["source"], path)
        times, language = (max(0.0, start), start + duration), str(part.get("language") or "")
        yield Recording(file, name, text, *times, channel, path, line, language=language)
