"""Subtitles in SRT or WebVTT as the transcript of a recording, and cutting a long one at their cues."""

import collections
import dataclasses
import functools
import html
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import regex

from sockeye_like.audio.recording import Recording
from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import CHINESE_OR_JAPANESE, is_language, plain_code
from sockeye_like.storage.lines import read_entry_lines, split_tokens

SUBTITLE_ENDINGS = (".srt", ".vtt")
_TIME = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})(?:[.,:](\d{1,3}))?"
_TIMES = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}(\s.*)?")
#: Readings above the text, tags, word times and styles. Then what is heard but not said, such as [music].
_NOT_SPOKEN = re.compile(
    r"<rt>[^<]*</rt>|</?(?i:[biucv]|font|lang|ruby)\b[^<>]*>|<[\d:.]+>|\{\\[^{}]*\}|[\u2060\u200e\u200f♪♫]"
    r"|\[[^\[\]]*\]|^\s*[-–]?\s*\([^()]*\)\s*$"
)
_CHANGE_OF_SPEAKER = re.compile(r"^\s*(?:[-–](?!\d)|>>)")
#: A speaker's name is in capitals, as in captions for the deaf, or begins most cues, as in a meeting's transcript.
_NAME_IN_CAPITALS = regex.compile(r"^\s*\p{Lu}[\p{Lu}.'’-]+(?: [\p{Lu}\d.'’-]+)?(?: \([^()]*\))? ?:(?!\S)")
_ANY_NAME = regex.compile(r"^\s*\p{L}[^\s:：]*(?: [^\s:：]+){0,3} ?(?::(?!\S)|：)")
_SENTENCE_END = re.compile(r"""(?<!\.\.)[.!?。！？؟।]["'”’»)」]*$""")
_BETWEEN_SIGNS = regex.compile(f"(?<=[{CHINESE_OR_JAPANESE}ー。、，！？])\n(?=[{CHINESE_OR_JAPANESE}])")
#: In seconds. A longer gap may hold speech that has no subtitle.
_LONGEST_GAP, _LONGEST_SEGMENT = 1.0, 20.0


class Cue(NamedTuple):
    start: float
    end: float
    text: str
    line: int


def subtitles_beside(audio: str, language: str | None) -> str | None:
    """For a.mp4 that is a.de.srt, with the `language` of the text, or else a.srt. WebVTT counts alike."""
    folder, name = os.path.split(audio)
    if not os.path.isdir(folder or "."):
        return None
    listed = _subtitles_in(folder, os.stat(folder or ".").st_mtime_ns)
    found = listed.get(os.path.splitext(name)[0]) or listed.get(name) or {}
    codes = [code for code in (plain_code(language or ""), "") if code in found] or ([] if language else list(found))
    if len(found) > 1 and not language and "" not in found:
        raise UserError(f"{audio} has subtitles in {' and '.join(found)}. Name the spoken one with --source-lang.")
    return os.path.join(folder, found[codes[0]]) if codes else None


def _language_of(subtitles: str) -> str:
    """The code in a name such as talk.de.srt, if it has one."""
    code = os.path.splitext(os.path.splitext(subtitles)[0])[1][1:]
    return plain_code(code) if is_language(code) else ""


def read_cues(path: str, encoding: str) -> list[Cue]:
    """The cues that have any words, in the order of time."""
    cues, before = list[Cue](), None
    written = sorted(_cues_as_written(path, encoding), key=lambda cue: cue.start)
    texts = [list(map(_without_markup, cue.text.split("\n"))) for cue in written]
    names_speakers = sum(bool(_ANY_NAME.match(text[0])) for text in texts) > max(1, len(texts) / 2)
    for cue, (first, *rest) in zip(written, texts, strict=True):
        plain = [_ANY_NAME.sub("", first) if names_speakers else first, *rest]
        shown = [" ".join(words) for line in plain if (words := split_tokens(line))]
        # Roll-up captions keep a line on the screen while the next appears, and flash it by itself in between.
        is_rolled = before and cue.start <= before[0] and shown[:1] == before[1]
        lines = shown[1:] if is_rolled and (len(shown) > 1 or cue.end - cue.start < 0.1) else shown
        if lines:
            cues.append(cue._replace(text=text_of(lines)))
        before = cue.end, shown[-1:]
    return cues


def text_of(lines: Sequence[str]) -> str:
    return _BETWEEN_SIGNS.sub("", "\n".join(lines)).replace("\n", " ")


def cut_at_cues(whole: Recording, seconds: float, path: str, encoding: str, most_seconds: float) -> list[Recording]:
    """A segment runs to the end of a sentence where it can, since times within one are the least exact."""
    segments, longest = list[Cue](), min(most_seconds, _LONGEST_SEGMENT)
    for cue in read_cues(path, encoding):
        if cue.start >= seconds:
            raise UserError(
                f"{path}, line {cue.line}: this cue begins at {cue.start:g} seconds, but {whole.path} lasts only "
                f"{seconds:.1f}. Check that the subtitles are those of this recording."
            )
        last, end = segments[-1] if segments else None, min(cue.end, seconds)
        gap = 0 if last is None or _SENTENCE_END.search(last.text) else _LONGEST_GAP
        if last and cue.start < last.end + gap and end - last.start <= longest:
            segments[-1] = last._replace(end=max(last.end, end), text=text_of([last.text, cue.text]))
        else:
            segments.append(cue._replace(end=end))
    return [
        dataclasses.replace(whole, id=f"{whole.id}@{cue.start:.2f}", listed_in=path, **cue._asdict())
        for cue in segments
    ]


def _without_markup(line: str) -> str:
    return _NAME_IN_CAPITALS.sub("", _CHANGE_OF_SPEAKER.sub("", html.unescape(_NOT_SPOKEN.sub("", line))))


def _cues_as_written(path: str, encoding: str) -> Iterator[Cue]:
    lines = list(read_entry_lines(path, encoding))
    places = [place for place, line in enumerate(lines) if "-->" in line and re.match(r"\s*-?\d+:", line)]
    if not places and any(line.strip() not in ("", "WEBVTT") for line in lines):
        raise UserError(f"{path} has no cues. Subtitles must be SRT or WebVTT.")
    for place, following in itertools.pairwise([*places, len(lines)]):
        if not (times := _TIMES.fullmatch(lines[place])):
            raise UserError(f"{path}, line {place + 1}: a cue's times must be like 00:01:02,500 --> 00:01:04,000.")
        start, end = _seconds(*times.groups()[:4]), _seconds(*times.groups()[4:8])
        if end < start:
            raise UserError(f"{path}, line {place + 1}: this cue ends before it begins.")
        # SRT's text runs up to the next cue's number. In WebVTT a blank line ends it, as a note may follow.
        text = lines[place + 1 : following]
        if path.lower().endswith(".vtt"):
            text = list(itertools.takewhile(bool, text))
        elif following < len(lines) and (text := list(filter(str.strip, text))) and text[-1].strip().isdigit():
            text.pop()
        yield Cue(start, end, "\n".join(text), place + 1)


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return round(3600 * int(hours or 0) + 60 * int(minutes) + float(f"{seconds}.{fraction or 0}"), 3)


@functools.lru_cache(16)
def _subtitles_in(folder: str, version: int) -> Mapping[str, Mapping[str, str]]:
    """The files by the recording's name and then by their language. A folder is listed once for all its recordings."""
    found = collections.defaultdict[str, dict[str, str]](dict)
    for name in sorted(os.listdir(folder or ".")):
        if name.lower().endswith(SUBTITLE_ENDINGS):
            found[stem := os.path.splitext(name)[0]].setdefault("", name)
            if code := _language_of(name):
                found[os.path.splitext(stem)[0]].setdefault(code, name)
    return dict(found)
