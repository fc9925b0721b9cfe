"""Laying recordings out for Whisper to train on.

A batch of only its own length is many times faster than Whisper's 30 seconds. But its rows all end at their first long
pause, and a model that sees little else learns to end there, and loses its place in a window that is full of speech.
So the other batches are such windows, as a long recording gives them: with times or without, and filled to their end.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sockeye_like.data.audio.loudness import speech_span
from sockeye_like.data.audio.sound import Samples
from sockeye_like.data.audio.whisper_tokens import WhisperTokens

#: The tokens around one recording's text, at most: a prompt of three, two times and the end
MOST_ADDED_TOKENS = 6

#: Of rows with one recording, and of windows with several
_SHARE_WITH_TIMES, _SHARE_OF_WINDOWS_WITH_TIMES = 0.1, 0.6
#: Of batches that get such a row as well
_SHARE_WITH_SILENCE, _SHARE_WITH_ONE_RECORDING = 0.2, 0.6
#: The others end after the batch's own recordings, as the last window of a long recording ends early.
_SHARE_OF_WINDOWS_FILLED = 0.85
_LONGEST_PAUSE_SECONDS, _SHARE_OF_LONG_PAUSES = 1.5, 0.03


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

    def short(self, clips: Sequence[Clip], random: np.random.RandomState) -> list[Row]:
        rows = [self._alone(clip, random) for clip in clips]
        if random.rand() < _SHARE_WITH_SILENCE:
            rows.append(self._silence(len(clips[0].samples), random))
        return rows

    def windows(self, clips: Sequence[Clip], fillers: Iterator[Clip], random: np.random.RandomState) -> list[Row]:
        """Every clip is in one of them. `fillers` are other recordings, without end, for the room that is left."""
        waiting, rows = list(clips), list[Row]()
        while waiting:
            rows.append(self._window_of(waiting, fillers, random))
        if random.rand() < _SHARE_WITH_ONE_RECORDING:
            rows.append(self._alone(next(fillers), random))
        if random.rand() < _SHARE_WITH_SILENCE:
            rows.append(self._silence(random.randint(1, self._window + 1), random))
        return rows

    def _alone(self, clip: Clip, random: np.random.RandomState) -> Row:
        if random.rand() < _SHARE_WITH_TIMES:
            return self._row(clip.samples, self._timed(clip, 0), has_times=True)
        return self.plain(clip)

    def _window_of(self, waiting: list[Clip], fillers: Iterator[Clip], random: np.random.RandomState) -> Row:
        """Takes as many clips from `waiting` as fit, and at least one."""
        has_times, is_filled = random.rand() < _SHARE_OF_WINDOWS_WITH_TIMES, random.rand() < _SHARE_OF_WINDOWS_FILLED
        samples, ids, place = np.zeros(self._window, np.float32), list[int](), 0
        longest_pause = random.rand() * _LONGEST_PAUSE_SECONDS * self._rate
        while waiting or is_filled:
            clip = waiting[0] if waiting else next(fillers)
            pause = int(random.rand() * (self._window / 3 if random.rand() < _SHARE_OF_LONG_PAUSES else longest_pause))
            if waiting:
                # No pause should push a clip into a further window, which costs as much as this one.
                slack = self._window - place - sum(len(other.samples) for other in waiting)
                pause = min(pause, slack if slack >= 0 else pause if ids else 0)
            place += pause
            room = self._window - place
            if room <= 0 or (ids and len(ids) + len(clip.ids) + MOST_ADDED_TOKENS > self._tokens.positions):
                break
            labels = self._timed(clip, place) if has_times else clip.ids
            if len(clip.samples) > room:
                # A start without text tells a reader of long recordings where to begin the next window.
                if has_times and labels[0] < self._tokens.time(self._window / self._rate):
                    samples[place:], ids = clip.samples[:room], [*ids, labels[0]]
                break
            samples[place : place + len(clip.samples)], ids = clip.samples, [*ids, *labels]
            place += len(clip.samples)
            del waiting[:1]
        return self._row(samples, ids, has_times)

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
