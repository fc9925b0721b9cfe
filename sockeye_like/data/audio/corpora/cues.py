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
#: The scripts without spaces, and their punctuation
UNSPACED_SIGN = f"[{CHINESE_OR_JAPANESE}ー。、，！？；：「」『』（）《》]"
#: Two digits after a third colon would be frames, at an unknown rate.
_TIME = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})(?:(?:[.,]|:(?=\d{3}))(\d{1,3}))?"
CUE_TIMES = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}(\s.*)?")
#: It also finds a damaged line of times, which must not pass for speech.
_LIKE_TIMES = re.compile(r"^\s*-?\d+:.*-->|\d: ?\d\d[.,]\d{3}\W{0,6}[>→] ?\d+: ?\d")
#: After a blank line comes a note, or the next cue's name or number, which stands right above its times.
_AFTER_TEXT = re.compile(r"^[^\S\n]*\n(?:(?:NOTE|STYLE|REGION|WEBVTT)\b|.+\Z)", re.MULTILINE)
_DIRECTION_MARK = re.compile("[\u200e\u200f\u202a-\u202e\u2066-\u2069]")
_LINE_BREAK = re.compile(r"(?i:<br ?/?>)|\\N")
#: Readings above the text, tags, word times and styles
_MARKUP = re.compile(
    r"<r[pt]>[^<]*(?:</r[pt]>)?|</?(?i:[biuscv]|font|span|lang|ruby)\b[^<>]*>|<[\d:.]+>|\{(?:\\[^{}]*|/?[biu])\}"
    r"|\u2060|&(?:lrm|rlm);"
)
_HIGHLIGHT = re.compile("<u>|<font ")
_CHANGE_OF_SPEAKER = re.compile(r"(?:^[^\S\n]*|(?<=[.!?] ))(?:[-‐–]|—+)(?!\d)|(?<!\S)>>", re.MULTILINE)
#: What is heard but not said, such as [music]. Parentheses may hold speech, unless they begin a cue or fill a line.
_NOT_SPOKEN = re.compile(r"[♪♫]|\[[^\[\]]*\]:?|\A\s*[(（][^()（）]*[)）]:?|^ *\([^()]*\) *$", re.MULTILINE)
#: A speaker's name is in capitals, as in captions for the deaf, or begins most cues, as in a meeting's transcript.
_NAME_IN_CAPITALS = regex.compile(r"^\s*\p{Lu}[\p{Lu}.'’-]+(?:[ _][\p{Lu}\d.'’-]+)?(?: \([^()]*\))? ?:(?!\S)")
_ANY_NAME = regex.compile(r"^\s*\p{L}[^\s:：]*(?: [^\s:：]+){0,3} ?(?::(?!\S)|：)")
_SENTENCE_END = re.compile(r"""(?<!\.\.)[.!?。！？؟।]["'”’»)」]*$""")
_BETWEEN_SIGNS = regex.compile(f"(?<={UNSPACED_SIGN})\n(?={UNSPACED_SIGN})")
#: In seconds. A longer gap may hold speech that has no subtitle.
_LONGEST_GAP, _LONGEST_SEGMENT = 1.0, 20.0
#: Cues touch if they are at most so far apart, and one that is shorter than a flash cannot be read.
_TOUCHING, _FLASH = 0.01, 0.1
#: Roll-up captions have up to four lines.
_MOST_KEPT_LINES = 3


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
    stem = os.path.splitext(name)[0]
    if language and (exact := listed.get(f"{stem}.{language}", {}).get("")):
        return os.path.join(folder, exact)
    found = listed.get(stem) or listed.get(name) or {}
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
    written = sorted(_cues_as_written(path, encoding), key=lambda cue: cue.start)
    texts = [_spoken_lines(cue.text) for cue in written]
    names_speakers = sum(bool(_ANY_NAME.match(text[0])) for text in texts) > max(1, len(texts) / 2)
    cues, before, shown_before = list[Cue](), Cue(-1, -1, "", 0), list[str]()
    for cue, (first, *rest) in zip(written, texts, strict=True):
        plain = [_ANY_NAME.sub("", first) if names_speakers else first, *rest]
        shown = [" ".join(words) for line in plain if (words := split_tokens(line))]
        on_screen = shown_before if cue.start <= before.end + _TOUCHING else []
        if shown and shown == on_screen and _is_shown_again(cue, before):
            cues[-1] = cues[-1]._replace(end=max(cues[-1].end, cue.end))
        elif lines := _new_lines(shown, on_screen, cue.end - cue.start):
            cues.append(cue._replace(text=text_of(lines)))
        before, shown_before = cue, shown
    return cues


def text_of(lines: Sequence[str]) -> str:
    return _BETWEEN_SIGNS.sub("", "\n".join(lines)).replace("\n", " ")


def cut_at_cues(
    whole: Recording, seconds: float, cues: Sequence[Cue], path: str, most_seconds: float
) -> list[Recording]:
    """A segment runs to the end of a sentence where it can, since times within one are the least exact."""
    segments, longest = list[Cue](), min(most_seconds, _LONGEST_SEGMENT)
    for cue in cues:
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


def _spoken_lines(text: str) -> list[str]:
    plain = html.unescape(_MARKUP.sub("", _LINE_BREAK.sub("\n", text))).replace("\\h", " ")
    return [
        _NAME_IN_CAPITALS.sub("", line) for line in _NOT_SPOKEN.sub("", _CHANGE_OF_SPEAKER.sub("", plain)).split("\n")
    ]


def _is_shown_again(cue: Cue, before: Cue) -> bool:
    """A stream repeats a cue in each of its parts, and karaoke repeats it for each word that it highlights."""
    is_highlight = cue.text != before.text and _HIGHLIGHT.search(cue.text + before.text)
    return bool(is_highlight) or cue[:3] == before[:3]


def _new_lines(shown: list[str], on_screen: list[str], seconds: float) -> list[str]:
    """Roll-up captions keep lines on the screen while the next appears, and flash them by themselves in between."""
    most = min(_MOST_KEPT_LINES, len(shown) if seconds < _FLASH else len(shown) - 1)
    return shown[next((kept for kept in range(most, 0, -1) if shown[:kept] == on_screen[-kept:]), 0) :]


def _cues_as_written(path: str, encoding: str) -> Iterator[Cue]:
    lines = [*(_DIRECTION_MARK.sub("", line) for line in read_entry_lines(path, encoding)), ""]
    places = [place for place, line in enumerate(lines) if _LIKE_TIMES.search(line)]
    head = list(filter(str.strip, lines[: places[0]] if places else lines))
    if head and not places and not head[0].startswith("WEBVTT"):
        raise UserError(f"{path} has no cues. Subtitles must be SRT or WebVTT.")
    is_numbered = bool(head) and head[-1].strip().isdigit()
    for place, following in itertools.pairwise([*places, len(lines)]):
        if not (times := CUE_TIMES.fullmatch(lines[place])):
            raise UserError(f"{path}, line {place + 1}: a cue's times must be like 00:01:02,500 --> 00:01:04,000.")
        start, end = _seconds(*times.groups()[:4]), _seconds(*times.groups()[4:8])
        if end < start:
            raise UserError(f"{path}, line {place + 1}: this cue ends before it begins.")
        said, *after = _AFTER_TEXT.split("\n".join(lines[place + 1 : following]), maxsplit=1)
        text = list(filter(str.strip, said.split("\n")))
        # In SRT, the blank line may be missing, or stand below the number too.
        if is_numbered and not after and following < len(lines) and text and text[-1].strip().isdigit():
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
