"""From recordings to Whisper's inputs, and from its outputs to the loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from sockeye_like.core.protocols import Loss
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.data.audio.whisper_tokens import WhisperTokens
from sockeye_like.data.audio.whisper_windows import MOST_ADDED_TOKENS, Clip, Layout
from sockeye_like.data.corpus import Integers
from sockeye_like.losses.cross_entropy import Smoothing, output_layer_loss
from sockeye_like.models.pretrained.speech_description import SpeechDescription
from sockeye_like.models.pretrained.whisper import WhisperModel
from sockeye_like.tasks.batches import TensorBatch
from sockeye_like.tasks.speech.batches import FRAME_STEP
from sockeye_like.tasks.speech.options import SpeechSettings

#: Whisper knows that speech has ended by the padding after it.
_LEAST_PADDING_FRAMES = 32
#: A small corpus gives few updates, so more of them must be windows: so many seconds of an epoch, within these shares.
_SECONDS_IN_WINDOWS, _WINDOW_SHARES = 450, (0.25, 0.75)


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


class WhisperTask:
    """A `Task` and a `Batching`."""

    def __init__(
        self,
        model: WhisperModel,
        description: SpeechDescription,
        tokens: WhisperTokens,
        language: str | None,
        settings: SpeechSettings,
        training: SpeechCorpus,
    ) -> None:
        self.model, self._description, self._tokens, extractor = model, description, tokens, description.extractor
        self._hop, self._window, self._seconds = extractor.hop_length, extractor.n_samples, extractor.chunk_length
        self._layout = Layout(tokens, language, extractor.sampling_rate, self._window)
        self._smoothing = Smoothing(settings.loss.label_smoothing, settings.loss.label_smoothing_impl == "fairseq")
        seconds = int(training.lengths.sum()) * training.description.bins / extractor.sampling_rate
        given = settings.whisper.full_window_share
        self.window_share = default_window_share(seconds) if given is None else given
        self.added_count = len(tokens.prompt(language))

    def bounds(self, corpus: SpeechCorpus) -> tuple[Integers, Integers]:
        return np.ones_like(corpus.lengths), np.full_like(corpus.lengths, self._window)

    def unusable(self, corpus: SpeechCorpus) -> dict[str, np.ndarray]:
        most = self._tokens.positions - MOST_ADDED_TOKENS
        return {
            f"over Whisper's {self._seconds} seconds": corpus.lengths > self._window // corpus.description.bins,
            f"over Whisper's {most} tokens": corpus.labels.lengths[:] > most,
        }

    def batch(
        self, clips: Sequence[Clip], random: np.random.RandomState | None, fillers: Iterator[Clip]
    ) -> WhisperBatch:
        in_windows = self.window_share == 1 or (random is not None and random.rand() < self.window_share)
        if random is None:
            rows = list(map(self._layout.plain, clips))
        else:
            rows = self._layout.windows(clips, fillers, random) if in_windows else self._layout.short(clips, random)
        frames = max(len(row.samples) for row in rows) // self._hop + _LEAST_PADDING_FRAMES
        count = self._window if in_windows else min(self._window, (frames + -frames % FRAME_STEP) * self._hop)
        ids = nn.utils.rnn.pad_sequence([torch.tensor(row.inputs) for row in rows], True, self._tokens.end)
        places = [number * ids.size(1) + place for number, row in enumerate(rows) for place in range(len(row.inputs))]
        labels = [label for row in rows for label in row.labels]
        features = self._description.log_mel([row.samples for row in rows], count)
        return WhisperBatch(features, ids, torch.tensor(places), torch.tensor(labels))

    def inputs(self, batch: WhisperBatch, training: bool) -> tuple[Tensor, ...]:
        return batch.features, batch.ids

    def loss(self, outputs: tuple[Tensor, ...], batch: WhisperBatch) -> Loss:
        hidden = outputs[0].flatten(0, 1).index_select(0, batch.places)
        return output_layer_loss(hidden, self.model.output, batch.labels, self._smoothing)
