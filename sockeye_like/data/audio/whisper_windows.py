"""Laying recordings out for Whisper to train on.

Most batches have only their own length, which is many times faster than Whisper's 30 seconds. The others are full
windows, of one recording and of several in a row. With times and some silence among both, it unlearns none of these.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sockeye_like.data.audio.loudness import speech_span
from sockeye_like.data.audio.sound import Samples
from sockeye_like.data.audio.whisper_tokens import WhisperTokens

#: The tokens around one recording's text, at most: a prompt of three, two times and the end
MOST_ADDED_TOKENS = 6

_SHARE_WITH_TIMES, _SHARE_OF_WINDOWS_WITH_TIMES = 0.1, 0.6
#: Of batches. Other programs give silence in full windows, and those batches are few.
_SHARE_WITH_SILENCE, _SHARE_OF_WINDOWS_WITH_SILENCE = 0.2, 0.7
_LONGEST_GAP_SECONDS = 2.0


class Clip(NamedTuple):
    samples: Samples
    ids: Sequence[int]


class Row(NamedTuple):
    samples: Samples
    #: What the decoder reads, and what must follow each of those
    inputs: list[int]
    labels: list[int]


class Layout:
    def __init__(self, tokens: WhisperTokens, language: str | None, rate: int, window: int) -> None:
        """`window` is in samples."""
        self._tokens, self._language, self._rate, self._window = tokens, language, rate, window

    def plain(self, clip: Clip) -> Row:
        return self._row(clip.samples, clip.ids, has_times=False)

    def varied(self, clips: Sequence[Clip], in_windows: bool, random: np.random.RandomState) -> list[Row]:
        alone = clips[:1] if in_windows else clips
        rows = [
            self._row(one.samples, self._timed(one, 0), True) if random.rand() < _SHARE_WITH_TIMES else self.plain(one)
            for one in alone
        ]
        rows += self._packed(list(clips[len(alone) :]), random)
        if random.rand() < (_SHARE_OF_WINDOWS_WITH_SILENCE if in_windows else _SHARE_WITH_SILENCE):
            count = random.randint(len(clips[0].samples), self._window + 1) if in_windows else len(clips[0].samples)
            rows.append(self._silence(count, random))
        return rows

    def _packed(self, clips: list[Clip], random: np.random.RandomState) -> Iterator[Row]:
        while clips:
            has_times = random.rand() < _SHARE_OF_WINDOWS_WITH_TIMES
            samples, ids, place = np.zeros(self._window, np.float32), list[int](), 0
            gaps = self._gaps(clips, random)
            while clips and (place := place + gaps.pop(0)) < self._window:
                clip, room = clips[0], self._window - place
                if ids and len(ids) + len(clip.ids) + MOST_ADDED_TOKENS > self._tokens.positions:
                    break
                own = self._timed(clip, place) if has_times else clip.ids
                if len(clip.samples) > room:
                    # A start without text tells a reader of long recordings where to begin the next window.
                    if has_times and own[0] < self._tokens.time(self._window / self._rate):
                        samples[place:], ids = clip.samples[:room], [*ids, own[0]]
                    break
                samples[place : place + len(clip.samples)], ids = clip.samples, [*ids, *own]
                place += len(clips.pop(0).samples)
            yield self._row(samples, ids, has_times)

    def _gaps(self, clips: Sequence[Clip], random: np.random.RandomState) -> list[int]:
        """Before each clip. A batch seldom fills a window, and the model must not learn that its end is empty."""
        gaps = [0, *(int(random.rand() ** 2 * _LONGEST_GAP_SECONDS * self._rate) for _ in clips[1:])]
        slack = self._window - sum(gaps) - sum(len(clip.samples) for clip in clips)
        gaps[random.randint(len(gaps))] += int(max(0, slack) * random.rand() ** 0.5)
        return gaps

    def _timed(self, clip: Clip, place: int) -> list[int]:
        start, end = (self._tokens.time(place / self._rate + one) for one in speech_span(clip.samples, self._rate))
        return [start, *clip.ids, end]

    def _silence(self, count: int, random: np.random.RandomState) -> Row:
        level = 10 ** random.uniform(-4, -2) if random.rand() < 0.5 else 0.0
        hiss = np.convolve(random.standard_normal(count), random.uniform(0.1, 1) ** np.arange(8))[:count]
        row = self._row((level * hiss).astype(np.float32), [], has_times=random.rand() < 0.5)
        return row._replace(labels=[self._tokens.no_speech, *row.labels[1:]])

    def _row(self, samples: Samples, ids: Sequence[int], has_times: bool) -> Row:
        inputs = [*self._tokens.prompt(self._language, has_times), *ids]
        return Row(samples, inputs, [*inputs[1:], self._tokens.end])
