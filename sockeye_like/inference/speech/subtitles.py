"""Subtitles in SRT and WebVTT, cut into cues that can be read in the time that they show."""

import html
import itertools
import math
import unicodedata
from collections.abc import Iterator, Sequence

import regex

from sockeye_like.core.results import Word
from sockeye_like.data.audio.corpora.cues import UNSPACED_SIGN

FORMATS = ("srt", "vtt")

#: A cue has at most two lines of this width, and lasts at most so long.
LINE_WIDTH, MOST_SECONDS = 42, 7.0
#: A cue stays up for so long, and for its characters at this speed, unless the next one begins.
_LEAST_SECONDS, _CHARACTERS_A_SECOND = 1.0, 17
_PAUSE_SECONDS = 0.8
_SENTENCE_ENDS, _CLAUSE_ENDS = (*".!?…。！？؟।",), (*",;:，、；：،",)
_MOST_WORDS = 2 * LINE_WIDTH
_UNSPACED = regex.compile(UNSPACED_SIGN)


def cues_of(words: Sequence[Word]) -> list[Sequence[Word]]:
    return [cue for passage in _passages(words) for cue in _cut(passage)]


def subtitle_lines(cues: Sequence[Sequence[Word]], kind: str) -> Iterator[str]:
    if kind == "vtt":
        yield from ("WEBVTT", "")
    for number, (cue, following) in enumerate(itertools.zip_longest(cues, cues[1:]), 1):
        start, lines = cue[0].start, _lines(cue)
        wanted = start + min(MOST_SECONDS, max(_LEAST_SECONDS, _width(joined(cue)) / _CHARACTERS_A_SECOND))
        end = max(cue[-1].end, min(wanted, following[0].start if following else math.inf), start + 0.001)
        if kind == "srt":
            yield str(number)
        yield f"{_clock(start, kind)} --> {_clock(end, kind)}"
        yield from (*(_as_text(line, kind) for line in lines), "")


def joined(words: Sequence[Word]) -> str:
    return words[0].text + "".join(_between(before, word) + word.text for before, word in itertools.pairwise(words))


def _passages(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Splits the words at pauses, which no cue runs across."""
    breaks = [place for place in range(1, len(words)) if words[place].start - words[place - 1].end >= _PAUSE_SECONDS]
    return (words[first:end] for first, end in itertools.pairwise([0, *breaks, len(words)]) if first < end)


def _cut(words: Sequence[Word]) -> list[Sequence[Word]]:
    """Cuts a passage into few cues of like length, which end where sentences and clauses do."""
    best = [(0.0, 0)]
    for end in range(1, len(words) + 1):
        firsts = range(end - 1, max(-1, end - 1 - _MOST_WORDS), -1)
        fitting = itertools.takewhile(lambda first, end=end: _fits(words[first:end]), firsts)  # type: ignore[misc]
        cost, first = min((best[first][0] + _cost(words[first:end]), first) for first in fitting)
        best.append((cost + (_cost_of_break(*words[end - 1 : end + 1]) if end < len(words) else 0), first))
    cues, end = [], len(words)
    while end:
        cues.append(words[best[end][1] : end])
        end = best[end][1]
    return cues[::-1]


def _fits(cue: Sequence[Word]) -> bool:
    """Whether a cue fits its time and two lines, if each line is filled in turn."""
    lines, width = 1, _width(cue[0].text)
    for before, word in itertools.pairwise(cue):
        width += _width(_between(before, word) + word.text)
        if width > LINE_WIDTH:
            lines, width = lines + 1, _width(word.text)
    return len(cue) == 1 or (lines <= 2 and cue[-1].end - cue[0].start <= MOST_SECONDS)


def _cost(cue: Sequence[Word]) -> float:
    return 1 + (_width(joined(cue)) / (2 * LINE_WIDTH)) ** 2


def _cost_of_break(before: Word, after: Word) -> float:
    if before.text.rstrip("\"'”’»)").endswith(_SENTENCE_ENDS):
        return -0.9
    return 1 - before.text.endswith(_CLAUSE_ENDS) - (after.start - before.end) / _PAUSE_SECONDS


def _lines(cue: Sequence[Word]) -> list[str]:
    if len(cue) == 1 or _width(joined(cue)) <= LINE_WIDTH:
        return [joined(cue)]

    def badness(lines: list[str]) -> tuple[bool, int]:
        widest = max(map(_width, lines))
        return widest > LINE_WIDTH, widest - 8 * lines[0].endswith((*_SENTENCE_ENDS, *_CLAUSE_ENDS))

    return min(([joined(cue[:place]), joined(cue[place:])] for place in range(1, len(cue))), key=badness)


def _between(before: Word, after: Word) -> str:
    return "" if _UNSPACED.match(after.text) and _UNSPACED.search(before.text[-2:]) else " "


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_columns, text))


def _columns(sign: str) -> int:
    return 0 if unicodedata.category(sign) == "Mn" else 2 if unicodedata.east_asian_width(sign) in "WF" else 1


def _as_text(line: str, kind: str) -> str:
    if kind == "vtt":
        return html.escape(line, quote=False)
    # SRT has no escapes. An invisible word joiner keeps a player from taking text for a tag or a time.
    return line.replace("<", "<\u2060").replace("{\\", "{\u2060\\").replace("-->", "--\u2060>")


def _clock(seconds: float, kind: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{',' if kind == 'srt' else '.'}{milliseconds:03}"
