"""Laying recordings out in Whisper's windows to train on, and its loss.

A batch that is not padded to Whisper's 30 seconds is many times faster. But its rows all end at their first long
pause, and a model that sees little else learns to end there, and loses its place in a window that is full of speech.
So the other batches are such windows, as a long recording gives them: with times or without, and filled to their end.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sockeye_like.audio.loudness import Loudness
from sockeye_like.audio.sound import Samples
from sockeye_like.core.protocols import Loss, TensorBatch
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.corpus import Integers
from sockeye_like.families.speech.batches import FRAME_STEP, Clip, MoreClips, SampleRows, SampleTask, Unusable
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.whisper.model import WhisperAssets, WhisperModel
from sockeye_like.losses.cross_entropy import Smoothing, output_layer_loss
from sockeye_like.tokenizers.whisper import WhisperTokens

#: The tokens around one recording's text, at most: a prompt of three, two times and the end
MOST_ADDED_TOKENS = 6

#: The shares that get time stamps, of rows with one recording and of windows with several
_SHARE_WITH_TIMES, _SHARE_OF_WINDOWS_WITH_TIMES = 0.1, 0.6
#: The shares of batches that get a further row of silence, and one with a single recording
_SHARE_WITH_SILENCE, _SHARE_WITH_ONE_RECORDING = 0.2, 0.6
#: The other windows end after the batch's recordings, as the last window of a long recording ends early.
_SHARE_OF_WINDOWS_FILLED = 0.85
_LONGEST_PAUSE_SECONDS, _SHARE_OF_LONG_PAUSES = 1.5, 0.03
#: Looking no further ahead keeps the layout of a large batch linear.
_MOST_CLIPS_IN_A_WINDOW = 100
#: Whisper knows that speech has ended by the padding after it.
_LEAST_PADDING_FRAMES = 32
#: A small corpus gives few updates, so more of them must be windows: so many seconds of an epoch, within these shares.
_SECONDS_IN_WINDOWS, _WINDOW_SHARES = 450, (0.25, 0.75)


class WindowRow(NamedTuple):
    samples: Samples
    #: What the decoder reads, and what must follow each of those
    inputs: list[int]
    labels: list[int]


class PlannedRow(NamedTuple):
    #: In samples
    length: int
    render: Callable[[], WindowRow]


class WindowLayout:
    """It plans rows from the clips' lengths. Only rendering a row reads any sound."""

    def __init__(self, tokens: WhisperTokens, target: str | None, rate: int, window: int) -> None:
        """`target` is the language to translate into, and `window` is in samples."""
        self._tokens, self._target, self._rate, self._window = tokens, target, rate, window

    def plain(self, clip: Clip) -> PlannedRow:
        return PlannedRow(clip.length, lambda: self._row(clip.samples, clip.language, clip.ids, has_times=False))

    def short(self, clips: Sequence[Clip], random: np.random.RandomState) -> list[PlannedRow]:
        rows = [self._alone(clip, random) for clip in clips]
        if random.rand() < _SHARE_WITH_SILENCE:
            rows.append(self._silence(clips[0].length, clips[0].language, random))
        return rows

    def windows(self, clips: Sequence[Clip], extra: MoreClips, random: np.random.RandomState) -> list[PlannedRow]:
        """Puts every clip into a window, which has one language. `extra` is for the room that is left."""
        rows = list[PlannedRow]()
        for language in dict.fromkeys(clip.language for clip in clips):
            waiting = [clip for clip in clips if clip.language == language]
            while waiting:
                rows.append(self._window_of(waiting, extra(language), random))
        if random.rand() < _SHARE_WITH_ONE_RECORDING:
            rows.append(self._alone(next(extra(language)), random))
        if random.rand() < _SHARE_WITH_SILENCE:
            rows.append(self._silence(random.randint(1, self._window + 1), language, random))
        return rows

    def _alone(self, clip: Clip, random: np.random.RandomState) -> PlannedRow:
        if random.rand() < _SHARE_WITH_TIMES:
            return PlannedRow(clip.length, lambda: self._row(clip.samples, clip.language, self._timed(clip, 0), True))
        return self.plain(clip)

    def _window_of(self, waiting: list[Clip], extra: Iterator[Clip], random: np.random.RandomState) -> PlannedRow:
        """Takes as many clips from `waiting` as fit, and at least one."""
        has_times, is_filled = random.rand() < _SHARE_OF_WINDOWS_WITH_TIMES, random.rand() < _SHARE_OF_WINDOWS_FILLED
        placed, labels, place, language = list[tuple[Clip, int]](), 0, 0, waiting[0].language
        longest_pause = random.rand() * _LONGEST_PAUSE_SECONDS * self._rate
        while waiting or is_filled:
            clip = waiting[0] if waiting else next(extra)
            pause = int(random.rand() * (self._window / 3 if random.rand() < _SHARE_OF_LONG_PAUSES else longest_pause))
            if waiting:
                # No pause should push a clip into a further window, which costs as much as this one.
                slack = self._window - place - sum(other.length for other in waiting[:_MOST_CLIPS_IN_A_WINDOW])
                pause = min(pause, slack if slack >= 0 else pause if labels else 0)
            place += pause
            room = self._window - place
            if room <= 0 or (labels and labels + len(clip.ids) + MOST_ADDED_TOKENS > self._tokens.positions):
                break
            placed.append((clip, place))
            if clip.length > room:
                break
            labels, place = labels + len(clip.ids) + 2 * has_times, place + clip.length
            del waiting[:1]
        return PlannedRow(self._window, functools.partial(self._render_window, placed, language, has_times))

    def _render_window(self, placed: Sequence[tuple[Clip, int]], language: str, has_times: bool) -> WindowRow:
        """The last clip may reach past the window's end."""
        samples, ids = np.zeros(self._window, np.float32), list[int]()
        for clip, place in placed:
            labels, room = self._timed(clip, place) if has_times else clip.ids, self._window - place
            if clip.length <= room:
                samples[place : place + clip.length], ids = clip.samples, [*ids, *labels]
            elif has_times and labels[0] < self._tokens.time(self._window / self._rate):
                # A start without text tells a reader of long recordings where to begin the next window.
                samples[place:], ids = clip.samples[:room], [*ids, labels[0]]
        return self._row(samples, language, ids, has_times)

    def _timed(self, clip: Clip, place: int) -> list[int]:
        span = Loudness.of(clip.samples, self._rate).speech_span()
        start, end = (self._tokens.time(place / self._rate + seconds) for seconds in span)
        return [start, *clip.ids, end]

    def _silence(self, count: int, language: str, random: np.random.RandomState) -> PlannedRow:
        """It is a batch's last row, and so takes the generator over."""
        return PlannedRow(count, lambda: self._render_silence(count, language, copy.deepcopy(random)))

    def _render_silence(self, count: int, language: str, random: np.random.RandomState) -> WindowRow:
        level = 10 ** random.uniform(-4, -2) if random.rand() < 0.5 else 0.0
        hiss = np.convolve(random.standard_normal(count), random.uniform(0.1, 1) ** np.arange(8))[:count]
        row = self._row((level * hiss).astype(np.float32), language, [], has_times=random.rand() < 0.5)
        return row._replace(labels=[self._tokens.no_speech, *row.labels[1:]])

    def _row(self, samples: Samples, language: str, ids: Sequence[int], has_times: bool) -> WindowRow:
        inputs = [*self._tokens.prompt(language, self._target, has_times), *ids]
        return WindowRow(samples, inputs, [*inputs[1:], self._tokens.end])


def default_window_share(seconds_of_audio: float) -> float:
    return round(float(np.clip(_SECONDS_IN_WINDOWS / max(1, seconds_of_audio), *_WINDOW_SHARES)), 2)


@dataclass(frozen=True)
class WhisperBatch(TensorBatch):
    #: (rows, bins, frames)
    features: Tensor
    ids: Tensor
    #: Where the flattened ids are not padding, and what follows each of those places
    places: Tensor
    labels: Tensor


class WhisperTask(SampleTask):
    model: WhisperModel
    # Each language of a batch needs windows of its own.
    sorts_by_language = True

    def __init__(
        self,
        model: WhisperModel,
        assets: WhisperAssets,
        tokens: WhisperTokens,
        target: str | None,
        settings: SpeechSettings,
        training: SpeechCorpus,
    ) -> None:
        self.model, self._assets, self._tokens, extractor = model, assets, tokens, assets.extractor
        self._hop, self._window, self._seconds = extractor.hop_length, extractor.n_samples, extractor.chunk_length
        self._layout = WindowLayout(tokens, target, extractor.sampling_rate, self._window)
        self._smoothing = Smoothing(settings.loss.label_smoothing, settings.loss.label_smoothing_impl == "fairseq")
        seconds = int(training.lengths.sum()) * training.info.bins / extractor.sampling_rate
        given = settings.whisper.full_window_share
        self.window_share = default_window_share(seconds) if given is None else given
        self.added_count = len(tokens.prompt(training.languages[0], target))

    def bounds(self, corpus: SpeechCorpus) -> tuple[Integers, Integers]:
        return np.ones_like(corpus.lengths), np.full_like(corpus.lengths, self._window)

    def unusable(self, corpus: SpeechCorpus) -> Unusable:
        most = self._tokens.positions - MOST_ADDED_TOKENS
        return {
            f"over Whisper's {self._seconds} seconds": corpus.lengths > self._window // corpus.info.bins,
            f"over Whisper's {most} tokens": corpus.labels.lengths[:] > most,
        }

    def lay_out(self, clips: Sequence[Clip], random: np.random.RandomState | None, extra: MoreClips) -> SampleRows:
        in_windows = self.window_share == 1 or (random is not None and random.rand() < self.window_share)
        if random is None:
            rows = list(map(self._layout.plain, clips))
        else:
            rows = self._layout.windows(clips, extra, random) if in_windows else self._layout.short(clips, random)
        frames = max(row.length for row in rows) // self._hop + _LEAST_PADDING_FRAMES
        width = self._window if in_windows else min(self._window, (frames + -frames % FRAME_STEP) * self._hop)
        return SampleRows(rows, width)

    def collate(self, rows: Sequence[Any], width: int) -> WhisperBatch:
        rows = [planned.render() for planned in rows]
        ids = nn.utils.rnn.pad_sequence([torch.tensor(row.inputs) for row in rows], True, self._tokens.end)
        places = [number * ids.size(1) + place for number, row in enumerate(rows) for place in range(len(row.inputs))]
        labels = [label for row in rows for label in row.labels]
        features = self._assets.log_mel([row.samples for row in rows], width)
        return WhisperBatch(features, ids, torch.tensor(places), torch.tensor(labels))

    def inputs(self, batch: WhisperBatch, training: bool) -> tuple[Tensor, ...]:
        return batch.features, batch.ids

    def loss(self, outputs: tuple[Tensor, ...], batch: WhisperBatch) -> Loss:
        hidden, labels = self.hidden_states(outputs, batch)
        return output_layer_loss(hidden, self.model.output, labels, self._smoothing)

    def hidden_states(self, outputs: tuple[Tensor, ...], batch: WhisperBatch) -> tuple[Tensor, Tensor]:
        return outputs[0].flatten(0, 1).index_select(0, batch.places), batch.labels
